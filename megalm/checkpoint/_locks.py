"""File locks that name their holder, and that a killed holder gives up."""

import errno
import getpass
import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import filelock

from megalm.errors import RunFailed, UserError

_log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_LEASE_SECONDS = 30.0


class Lock:
    """An exclusive lock on `path`, for `what` it guards. Where the file system has none, a heartbeat lease."""

    def __init__(self, path: Path, what: str) -> None:
        self._path = path
        self._lease_path = path.with_name(path.name + ".lease")
        self._holder_path = path.with_name(path.name + ".holder")
        self._what = what
        self._lock: filelock.BaseFileLock = filelock.FileLock(
            path, thread_local=False, fallback_to_soft=False
        )

    def acquire(self, timeout: float, *, announce_lease: bool = False) -> None:
        try:
            if not self._try_native(timeout):
                if announce_lease:
                    _log.warning(
                        "The file system of %s has no file locks, so it is held by a heartbeat lease, which "
                        "ends %g s after its holder does.",
                        self._what,
                        _LEASE_SECONDS,
                    )
                self._lock = filelock.SoftFileLease(
                    self._lease_path, lease_duration=_LEASE_SECONDS, thread_local=False
                )
                # A holder that died on another host shows only once its lease has been watched running out.
                timeout = max(timeout, 1.2 * _LEASE_SECONDS)
                self._lock.acquire(timeout=timeout)
        except filelock.Timeout:
            raise UserError(
                f"Another job is using {self._what}: {self._holder()} holds {self._path}, and did not let go "
                f"within {timeout:g} s. Stop that job, or choose another folder."
            ) from None
        with suppress(OSError):  # On a full disk the lock is still good.
            self._holder_path.write_text(_this_process(), encoding="utf-8")

    def _try_native(self, timeout: float) -> bool:
        try:
            self._lock.acquire(timeout=timeout)
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return False
            raise
        return True

    def _holder(self) -> str:
        try:
            return self._holder_path.read_text(encoding="utf-8", errors="replace")[:300]
        except OSError:
            return "an unknown process"

    def check(self) -> None:
        """Raise if a lease ran out, as it can while a process is suspended, and another job took it."""
        if getattr(self._lock, "compromise", None) is not None:
            raise RunFailed(f"This job lost its lease on {self._what}, so it must write no more there.")

    def release(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                self._holder_path.unlink()
            self._lock.release()

    def is_held(self) -> bool:
        """Whether another live process, or another Lock of this one, holds it."""
        try:
            if self._try_native(0):
                self._lock.release()
                return False
            return time.time() - self._lease_path.stat().st_mtime < 10 * _LEASE_SECONDS  # Clocks may differ.
        except filelock.Timeout:
            return True
        except FileNotFoundError:
            return False

    def remove(self) -> None:
        """Delete its files. Safe only for a path that nobody will lock again."""
        self.release()
        for path in (self._path, self._lease_path, self._holder_path):
            with suppress(OSError):
                path.unlink()


def _this_process() -> str:
    user = f"user {os.getuid()}"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    return f"process {os.getpid()} of {user} on {socket.gethostname()}{job} (since {time.strftime('%F %T')})"
