"""Taking turns at a folder, and reporting the faults of the disk that it lies on."""

import errno
import fcntl
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_utils.errors import DataError

_log = logging.getLogger(__name__)

_FIRST_NOTE_S, _NOTE_EVERY_S = 5.0, 300.0
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock that the system frees when its holder dies. So waiting needs no time limit."""
    from filelock import FileLock, Timeout

    _check_locks_work(path.parent)
    lock = FileLock(path)
    started, patience = time.monotonic(), _FIRST_NOTE_S
    while True:
        try:
            lock.acquire(timeout=patience)
            break
        except Timeout:
            waited, patience = time.monotonic() - started, _NOTE_EVERY_S
            _log.info("Another process is preparing this data and holds %s. Waited %.0f s.", path, waited)
    try:
        yield
    finally:
        lock.release()


def _check_locks_work(folder: Path) -> None:
    """filelock takes some refusals for a busy lock, and would wait for ever."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise DataError(
                f"The file system of {folder} has no file locks ({error.strerror}). Put the output or the "
                "cache ($MEGALM_CACHE) on one that has, such as a local disk."
            ) from None


@contextmanager
def disk_faults(folder: Path, mend: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{error.filename or folder} cannot be used: {error.strerror or error}. {mend}"
        ) from None
