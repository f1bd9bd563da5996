"""The signals that ask a job to stop."""

import signal
from collections.abc import Callable, Mapping
from typing import Any

from megalm.errors import Interrupted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def handle_stop_signals(handler: Callable[[signal.Signals], None]) -> dict[signal.Signals, Any]:
    """Install `handler`, and return the handlers that it replaces. Under nohup, SIGHUP stays ignored."""
    return {
        number: signal.signal(number, lambda received, _: handler(signal.Signals(received)))
        for number in STOP_SIGNALS
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }


def restore_handlers(handlers: Mapping[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def interrupt(received: signal.Signals) -> None:
    """The handler while there is nothing to save."""
    raise Interrupted(f"Interrupted by {received.name}.")
