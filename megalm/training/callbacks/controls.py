"""Stopping or saving a running job by signals, a time limit, or the files SAVE and STOP."""

import logging
import signal
import threading
import time
from pathlib import Path
from typing import Any

from megalm.runtime.errors import EXIT_INTERRUPTED, Interrupted
from megalm.runtime.locks import Lock
from megalm.runtime.restarts import forbid_restart
from megalm.runtime.signals import handle_stop_signals, restore_handlers
from megalm.training.loop import Callback, Loop
from megalm.training.step import Request, StepResult

_log = logging.getLogger(__name__)

LOOK_SECONDS = 0.2  # On a network file system, checking the folder can cost as much as a small step.


class Controls(Callback):
    """Turns signals, a `deadline` in Unix time, and control files into requests. A file is removed once it is read.

    Once the folder's `lock` is lost, the files at that path are meant for another job, and are left alone.
    """

    def __init__(self, run_dir: Path, deadline: float | None = None, lock: Lock | None = None) -> None:
        self._lock = lock
        self._files = {Request.SAVE: run_dir / "SAVE", Request.STOP: run_dir / "STOP"}
        self._deadline = deadline
        self._signal: str | None = None
        self._reason: str | None = None
        self._handlers: dict[signal.Signals, Any] = {}
        self._is_first_rank = False
        self._next_look = 0.0

    def start(self, loop: Loop) -> None:
        self._is_first_rank = loop.world.rank == 0
        if threading.current_thread() is threading.main_thread():
            self._handlers = handle_stop_signals(self._on_signal)

    def _on_signal(self, received: signal.Signals) -> None:
        # Only Ctrl-C can mean impatience: schedulers and launchers often each send SIGTERM.
        if received == signal.SIGINT and self._signal == received.name:
            raise Interrupted("Stopped at once by a second Ctrl-C. The last checkpoint stands.")
        self._signal = received.name

    def requests(self) -> set[Request]:
        self._reason = self._signal
        asked = set()
        if self._is_first_rank and self._deadline is not None and time.time() >= self._deadline:
            self._reason = "the time limit"
        if self._is_first_rank and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_SECONDS
            asked = {request for request, path in self._files.items() if path.exists()}
            if asked and self._lock is not None and self._lock.is_lost():
                asked = set()
            for request in asked:
                self._files[request].unlink(missing_ok=True)
            if Request.STOP in asked:
                self._reason = "the STOP file"
        if self._reason != self._signal:  # A signal may be torchrun's own, before it restarts the ranks.
            forbid_restart(EXIT_INTERRUPTED, f"It stopped because of {self._reason}.")
        return asked | ({Request.STOP} if self._reason else set())

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if Request.STOP in result.requests and (reason := loop.world.find(self._reason or None)):
            _log.info("Saving and stopping after step %d, because of %s.", loop.progress.step, reason)

    def close(self) -> None:
        restore_handlers(self._handlers)
