"""File locks that also work across hosts, and turning disk errors into DataError."""

import errno
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from data_utils.errors import DataError
from data_utils.liveness import on_progress, report_progress

if TYPE_CHECKING:
    from filelock import BaseFileLock

_log = logging.getLogger(__name__)

_STATUS_EVERY_S = 5.0  # How often a holder that makes progress says so, and how often a waiter looks.
_STUCK_AFTER_S = 900.0  # Longer than any single step, such as flushing a large corpus to the disk.
_LEASE_S = 30.0
_FIRST_NOTE_S, _NOTE_EVERY_S = 5.0, 300.0
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path) -> Iterator["Holder"]:
    """Hold the lock at `path`. Wait while its holder makes progress, and raise DataError if that is stuck.

    The lock has two parts. The system's file lock is freed the moment that its holder dies, but some file
    systems have none, and on others it holds only within one host (Lustre's localflock, NFS's nolock). So the
    holder also keeps a lease: a file that a thread touches at intervals, which every host sees.
    """
    from filelock import FileLock, SoftFileLease

    status_path = path.with_name(f"{path.name}.holder")
    waiter = _Waiter(path, status_path)
    with ExitStack() as held:
        try:
            waiter.acquire(FileLock(path, fallback_to_soft=False), held)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        waiter.acquire(SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=_LEASE_S), held)
        holder = Holder(path, status_path)
        held.callback(holder.remove_status)
        held.enter_context(on_progress(holder.note_progress))
        yield holder


class Holder:
    """Writes the lock's status file. Its first line names this process, and its second changes with progress."""

    def __init__(self, lock_path: Path, status_path: Path) -> None:
        self._lock_path, self._status_path = lock_path, status_path
        slurm_job = f" (Slurm job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
        self._name = f"process {os.getpid()} on {socket.gethostname()}{slurm_job}"
        self._write_status()

    def _write_status(self) -> None:
        self._status = f"{self._name}\n{uuid.uuid4().hex}\n"
        self._status_path.write_text(self._status, encoding="utf-8")
        self._next_status_at = time.monotonic() + _STATUS_EVERY_S

    def note_progress(self) -> None:
        if time.monotonic() < self._next_status_at:
            return
        if self.is_lost():
            raise DataError(
                f"This process has lost the lock {self._lock_path}: the folder was removed, or another process "
                "took over while this one was suspended. Run the command again."
            )
        self._write_status()

    def is_lost(self) -> bool:
        """Whether the folder is gone or has another holder, so that this process must leave it alone."""
        return _read_status(self._status_path) != self._status

    def remove_status(self) -> None:
        with suppress(OSError):
            if not self.is_lost():
                self._status_path.unlink()


class _Waiter:
    """Waits for a lock, and watches its status file for progress. It uses the local clock, since hosts may differ."""

    def __init__(self, lock_path: Path, status_path: Path) -> None:
        self._lock_path, self._status_path = lock_path, status_path
        self._started_at = self._progress_at = time.monotonic()
        self._next_note_at = self._started_at + _FIRST_NOTE_S
        self._status = ""

    def acquire(self, lock: "BaseFileLock", held: ExitStack) -> None:
        from filelock import Timeout

        while True:
            try:
                held.enter_context(lock.acquire(timeout=_STATUS_EVERY_S))
                return
            except Timeout:
                self._check_holder()

    def _check_holder(self) -> None:
        status, now = _read_status(self._status_path), time.monotonic()
        if status != self._status:
            self._status, self._progress_at = status, now
            report_progress()  # Others may be waiting for a lock that this process holds meanwhile.
        holder = status.partition("\n")[0] or "an unknown process"
        if now - self._progress_at > _STUCK_AFTER_S:
            raise DataError(
                f"The lock {self._lock_path} is held by {holder}, which has made no progress in preparing this "
                f"data for {_STUCK_AFTER_S / 60:g} minutes. End that process, or resume it if it is suspended, "
                "and run this command again. Its finished shards are kept."
            )
        if now >= self._next_note_at:
            self._next_note_at = now + _NOTE_EVERY_S
            message = "Another process is preparing this data: %s holds %s. Waited %.0f s."
            _log.info(message, holder, self._lock_path, now - self._started_at)


def _read_status(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""


@contextmanager
def disk_errors(folder: Path, fix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path, reason = error.filename or folder, error.strerror or error
        raise DataError(f"{path} cannot be used: {reason}. {fix}") from None
