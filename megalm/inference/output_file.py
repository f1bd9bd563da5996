"""Writing results to a file. It overwrites only an earlier output of megalm that nobody has changed since.

Plain text cannot carry a signature, so the checksum of each output is recorded in megalm's cache.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from data_utils.preparation import cache_folder
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors, replace_file


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an --output that cannot be written, or that would replace anything but an earlier output."""
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise UserError(f"--output is {path}, which is no file in a folder that exists.")
    if _is_stream(path):
        return
    if not os.access(path.resolve().parent, os.W_OK):
        raise UserError(f"--output is {path}, in a folder that cannot be written. Choose another.")
    if not path.exists():
        return
    if any(path.samefile(other) for other in inputs):
        raise UserError(f"--output is {path}, which would overwrite an input. Choose another file.")
    with disk_errors(UserError, f"--output is {path}, which exists and cannot be read"):
        if path.stat().st_size and not _is_earlier_output(path):
            raise UserError(
                f"--output is {path}, which exists and is not as megalm wrote it. Remove it, or choose "
                "another file."
            )


def write_output(path: Path, text: str) -> None:
    check_output(path)  # The work may have taken hours, in which a file can appear.
    with disk_errors(UserError, f"{path} cannot be written"):
        if _is_stream(path):
            path.write_text(text, encoding="utf-8")
            return
        replace_file(path.resolve(), text)
    with suppress(OSError):  # With no record, the next command only asks for the file to be removed.
        record = _record_of(path)
        record.parent.mkdir(parents=True, exist_ok=True)
        replace_file(record, hashlib.sha256(text.encode()).hexdigest())


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device."""
    return path.exists() and not path.is_file()


def _record_of(path: Path) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _is_earlier_output(path: Path) -> bool:
    record = _record_of(path)
    if not os.path.isfile(record):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == record.read_text()
