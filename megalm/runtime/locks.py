"""File locks that record who holds them, and that are freed when the holder is killed."""

import errno
import getpass
import logging
import os
import socket
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from megalm.runtime.errors import RunFailed, UserError

_log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
_LEASE_SECONDS = 30.0

_acquired: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """An exclusive lock on `path`. Messages say that it guards `what`.

    It has two parts. The system's file lock is freed the moment that its holder dies, but some file systems have
    none, and on others it holds only within one host (Lustre's localflock, NFS's nolock). So the holder also keeps
    a lease: a file that a thread touches at intervals, which every host sees.
    """

    def __init__(self, path: Path, what: str) -> None:
        self._path = path.absolute()
        self._shown_path = path
        self._lease_path = self._path.with_name(path.name + ".lease")
        self._holder_path = self._path.with_name(path.name + ".holder")
        self.what = what
        self._native = filelock.FileLock(self._path, thread_local=False, fallback_to_soft=False)
        self._lease = filelock.SoftFileLease(
            self._lease_path, lease_duration=_LEASE_SECONDS, thread_local=False
        )
        self._lease_file: BinaryIO | None = None  # Kept open, so that it can be found if its folder moves.

    def acquire(self, timeout: float, *, announce_lease: bool = False) -> None:
        try:
            self._try_native(timeout)
            if self._native.is_locked and self._was_held_on_this_host():
                # The system's lock is reliable within a host, so that holder is dead, or this folder is a copy.
                self._holder_path.unlink(missing_ok=True)
                self._lease_path.unlink(missing_ok=True)
            if not self._try_lease():
                # The only way to tell that a holder on another host has died is to watch its lease expire.
                timeout = max(timeout, 1.2 * _LEASE_SECONDS)
                if announce_lease:
                    _log.info("Waiting up to %g s to see whether %s is alive.", timeout, self.holder())
                self._wait_for_lease(timeout)
            self._lease_file = self._lease_path.open("rb")
        except filelock.Timeout:
            self.release()
            raise UserError(
                f"Another job is using {self.what}: {self.holder()} holds {self._shown_path}, and did not let "
                f"go within {timeout:g} s. Stop that job, or choose another folder."
            ) from None
        except BaseException:
            self.release()
            raise
        _acquired.add(self)
        with suppress(OSError):  # On a full disk the lock is still good.
            self._holder_path.write_text(f"{_this_process()}\n{_boot_id()}", encoding="utf-8")

    def _try_native(self, timeout: float) -> None:
        try:
            self._native.acquire(timeout=timeout)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise

    def _try_lease(self) -> bool:
        """Try twice, because filelock's first attempt only clears the lease of a dead process on this host."""
        for _ in range(2):
            with suppress(filelock.Timeout):
                self._lease.acquire(timeout=0)
                return True
        return False

    def _wait_for_lease(self, timeout: float) -> None:
        """A process that is killed just after it has created the lease leaves it empty. filelock never expires that."""
        before = self._empty_lease()
        try:
            self._lease.acquire(timeout=1.2 * _LEASE_SECONDS if before else timeout)
        except filelock.Timeout:
            if before is None:
                raise
            if self._empty_lease() == before:
                self._lease_path.unlink(missing_ok=True)
            self._lease.acquire(timeout=timeout)

    def _empty_lease(self) -> tuple[int, int] | None:
        """Return the lease's inode and the time of its last renewal, if it is an empty file."""
        with suppress(FileNotFoundError):
            if not (status := self._lease_path.stat()).st_size:
                return status.st_ino, status.st_mtime_ns
        return None

    def holder(self) -> str:
        return self._holder_record().partition("\n")[0] or "an unknown process"

    def _was_held_on_this_host(self) -> bool:
        return self._holder_record().partition("\n")[2] == _boot_id() != ""

    def _holder_record(self) -> str:
        """Return the holder file's text: a line that names the holder, and a line with its host's boot id."""
        try:
            return self._holder_path.read_text(encoding="utf-8", errors="replace")[:400]
        except OSError:
            return ""

    def is_lost(self) -> bool:
        """Return whether the lock was acquired, but its path no longer leads to our lease.

        This happens when its folder is moved or removed, or when another job takes over a lease that expired while
        this process was suspended.
        """
        return self._lease_file is not None and not self._is_our_lease(self._lease_path)

    def _is_our_lease(self, path: Path) -> bool:
        assert self._lease_file is not None
        try:
            return os.path.samestat(path.stat(), os.fstat(self._lease_file.fileno()))
        except OSError as error:
            if error.errno in _GONE:
                return False
            raise

    def moved_to(self) -> Path | None:
        """The new path of the lock's folder, if it has been moved and this process still holds it there."""
        if self._lease_file is None or not self.is_lost():
            return None
        with suppress(OSError):
            path = Path(f"/proc/self/fd/{self._lease_file.fileno()}").readlink()
            if path.name == self._lease_path.name and self._is_our_lease(path):
                return path.parent
        return None

    def check(self) -> None:
        """Raise if the lock is lost. Call it before each change to what the lock guards."""
        if self.is_lost():
            raise RunFailed(
                f"This job has lost {self.what}, which was moved, removed or taken by another job, so it "
                "writes no more there."
            )

    def release(self) -> None:
        if self._lease_file is not None:
            with suppress(OSError):
                if not self.is_lost():
                    self._holder_path.unlink()
                elif (folder := self.moved_to()) is not None:
                    (folder / self._holder_path.name).unlink(missing_ok=True)
                    (folder / self._lease_path.name).unlink()
            self._lease_file.close()
            self._lease_file = None
        self._lease.release()  # It leaves another holder's file alone.
        self._native.release()

    def is_held(self) -> bool:
        """Whether another live process, or another Lock of this one, holds it."""
        try:
            self._try_native(0)
            if not self._lease_path.exists() or self._try_lease():
                return False
            return time.time() - self._lease_path.stat().st_mtime < 10 * _LEASE_SECONDS  # Clocks may differ.
        except filelock.Timeout:
            return True
        except FileNotFoundError:
            return False
        finally:
            self.release()

    def remove(self) -> None:
        """Release the lock and delete its files. This is safe only if nobody will lock the path again."""
        self.release()
        for path in (self._path, self._lease_path, self._holder_path):
            with suppress(OSError):
                path.unlink()


def release_all() -> None:
    """Release all locks. Call it before an exec, which keeps the process id, so old leases would look alive."""
    for lock in list(_acquired):
        lock.release()


def _boot_id() -> str:
    """Return an id that all processes under one Linux kernel share, in any container. It is empty on other systems."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
    except OSError:
        return ""


def _this_process() -> str:
    user = f"user {os.getuid()}"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    return f"process {os.getpid()} of {user} on {socket.gethostname()}{job} (since {time.strftime('%F %T')})"
