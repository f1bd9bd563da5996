"""What a corpus needs locally before its first step: its index, its tokenizer, and samples of its tokens."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from data_utils.errors import DataError
from data_utils.remote.paths import AnyPath, RemotePath
from data_utils.remote.requests import send_all

_log = logging.getLogger(__name__)

_WORTH_A_NOTE_BYTES = 2**26


def local_copy(path: AnyPath) -> Path:
    """Return a local path as it is. Download a remote file or folder into the cache once, and return the copy."""
    if isinstance(path, Path):
        return path
    is_folder = path.is_dir()
    files = path.files_below() if is_folder else [path]
    entry = _entry(path, sorted(file.identity for file in files))
    for file in files:
        names = file.parts[len(path.parts) :] if is_folder else ()
        if ".." in (path.name, *names):
            raise DataError(f"{file} has '..' in its name, so it cannot be copied. Rename it.")
        _download(file, entry, entry.joinpath("copy", path.name, *names))
    return entry / "copy" / path.name


def read_pieces(path: AnyPath, ranges: Sequence[tuple[int, int]]) -> bytes:
    """Return a few small (start, stop) ranges of a file, joined. Those of a remote file are fetched once."""
    if isinstance(path, Path):
        with open(path, "rb", buffering=0) as file:
            return b"".join(os.pread(file.fileno(), stop - start, start) for start, stop in ranges)
    ranges = [(start, stop) for start, stop in ranges if start < stop]

    def fetch(target: BinaryIO) -> None:
        target.writelines(send_all([path.request(*piece) for piece in ranges], path.session.timeout))

    entry = _entry(path, [path.identity, ranges])
    _write_once(entry, entry / "pieces", sum(stop - start for start, stop in ranges), fetch)
    return (entry / "pieces").read_bytes()


def _entry(path: RemotePath, key: object) -> Path:
    return path.session.cache / "objects" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _download(file: RemotePath, entry: Path, copy: Path) -> None:
    size = file.stat().st_size

    def fetch(target: BinaryIO) -> None:
        if size >= _WORTH_A_NOTE_BYTES:
            _log.info("Downloading %s (%.0f MiB) once, into %s.", file, size / 2**20, entry)
        with file.open() as source:
            shutil.copyfileobj(source, target)

    _write_once(entry, copy, size, fetch)


def _write_once(entry: Path, target: Path, size: int, write: Callable[[BinaryIO], None]) -> None:
    """One process writes the file, and the others wait for it. It appears complete or not at all."""
    from data_utils.preparation.locks import disk_errors, locked  # That package imports this one.

    def is_complete() -> bool:
        return target.is_file() and target.stat().st_size == size

    with disk_errors(entry, "Free some space, or set $MEGALM_CACHE to a folder that can be written."):
        if is_complete():
            return
        with locked(entry / "lock"):
            if is_complete():
                return
            with open(entry / "partial", "wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            target.parent.mkdir(parents=True, exist_ok=True)
            (entry / "partial").replace(target)
