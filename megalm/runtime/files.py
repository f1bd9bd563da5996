"""Small files, written so that a crash or a power cut leaves the old content or the new, never a mixture."""

import json
import os
import resource
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megalm.runtime.errors import UserError
from megalm.runtime.polling import poll

_VISIBLE_SECONDS = 10.0


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard one. A gloo group needs a socket for each peer."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports an infinite hard limit, and refuses it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def becomes_visible(path: Path) -> bool:
    """Wait for a file that another host has just created. A network file system may take seconds to show it."""
    return poll(path.exists, _VISIBLE_SECONDS, interval=0.2)


def replace_file(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    """Write a file atomically, even if several processes write it at once. `durable` also syncs it to disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with disk_errors(UserError, f"{path} cannot be written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def read_json(path: Path, fix: str = "") -> dict[str, Any]:
    """Read a JSON object, or return {} if there is no such file. `fix` is advice to append to an error."""
    from data_utils.readers import read_text_file  # It imports numpy, which would slow `megalm --help`.

    try:
        content = json.loads(read_text_file(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. {fix}".strip()) from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object. {fix}".strip())
    return content


def sync_folder(path: Path) -> None:
    """Sync a folder to disk, so that files created or renamed in it survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems refuse, and need no such step.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def disk_errors(kind: type[Exception], what: str, fix: str = "") -> Iterator[None]:
    """Re-raise an OSError as `kind`. The message has `what` failed, the system's reason and the advice `fix`."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename and str(error.filename) not in what else ""
        raise kind(f"{what}: {error.strerror or error}{where}. {fix}".strip()) from None
