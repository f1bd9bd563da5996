"""The signals that ask a job to stop, and an exit that cannot hang."""

import atexit
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

from megalm.runtime.errors import Interrupted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def handle_stop_signals(handler: Callable[[signal.Signals], None]) -> dict[signal.Signals, Any]:
    """Install `handler`, and return the handlers that it replaces. Under nohup, SIGHUP stays ignored."""
    return {
        number: signal.signal(number, lambda received, _: handler(signal.Signals(received)))
        for number in STOP_SIGNALS
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }


def ignore_stop_signals() -> None:
    """Ignore stop signals in a process that is about to exit. Unlike a handler, this lasts through shutdown."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def restore_handlers(handlers: Mapping[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def interrupt(received: signal.Signals) -> None:
    """Raise Interrupted. This is the signal handler while there is nothing to save."""
    raise Interrupted(f"Interrupted by {received.name}.")


def run_at_exit(action: Callable[[], None], *, timeout: float) -> None:
    """Like `atexit.register`, for an `action` that may block. The exit waits at most `timeout` seconds for it."""
    exiting = threading.Event()

    def act() -> None:
        exiting.wait()
        action()

    def wait() -> None:
        exiting.set()
        thread.join(timeout)

    thread = threading.Thread(target=act, daemon=True)
    thread.start()  # Python 3.12 cannot start a thread at exit.
    atexit.register(wait)
