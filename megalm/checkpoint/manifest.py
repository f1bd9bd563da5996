"""A checkpoint's manifest, which lists its tensors and files with their checksums."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError, model_validator

from data_utils.storage import open_file_system
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import replace_file

MANIFEST = "manifest.json"
FROZEN = "frozen"
EMA = "ema"  # The section of the averaged weights.
REMOTE_SOURCE = "remote.url"  # A fetched checkpoint downloads its missing files from the URL in this file.
REMOTE_DAMAGE = "remote.damaged"  # That file takes this name once a download has proved damaged.
FORMAT = "megalm-checkpoint"
FORMAT_VERSION = 1


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause}.")
        self.cause = cause


class TensorEntry(BaseModel):
    shape: list[NonNegativeInt]
    dtype: str


class BoxEntry(BaseModel):
    offset: list[NonNegativeInt]
    size: list[NonNegativeInt]


class FileEntry(BaseModel):
    bytes: NonNegativeInt
    sha256: str
    boxes: dict[str, BoxEntry] = {}


class Manifest(BaseModel):
    step: NonNegativeInt
    valid_loss: float | None = None
    metrics: dict[str, float] = {}
    config: dict[str, Any] = {}
    state: dict[str, Any] = {}
    tensors: dict[str, dict[str, TensorEntry]]
    files: dict[str, FileEntry]

    @model_validator(mode="after")
    def _check(self) -> Self:
        covered: Counter[tuple[str, str]] = Counter()
        for path, file in self.files.items():
            parts = PurePosixPath(path).parts
            if not parts or path.startswith("/") or ".." in parts:
                raise ValueError(f"the file {path!r} lies outside the checkpoint")
            for name, box in file.boxes.items():
                whole = self.tensors.get(parts[0], {}).get(name)
                ends = map(sum, zip(box.offset, box.size, strict=True))
                if whole is None or any(end > size for end, size in zip(ends, whole.shape, strict=True)):
                    raise ValueError(f"{path} holds a part of {name} that lies outside that tensor")
                covered[parts[0], name] += math.prod(box.size)
        for section, tensors in self.tensors.items():
            for name, whole in tensors.items():
                if covered[section, name] != math.prod(whole.shape):
                    raise ValueError(f"the parts of {name} do not add up to its shape {whole.shape}")
        return self


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **manifest.model_dump(mode="json")}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    replace_file(
        folder / MANIFEST, "{\n" + ",\n".join([*lines, f'"checksum": "{_checksum(content)}"']) + "\n}\n"
    )


def describe_file(path: Path) -> dict[str, Any]:
    """Flush a new file to disk, and return its size and checksum."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return {
            "bytes": os.fstat(file.fileno()).st_size,
            "sha256": hashlib.file_digest(file, "sha256").hexdigest(),
        }


class Checkpoint:
    """A checkpoint folder whose manifest is intact. `check_files` verifies the other files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = self._read_manifest()
        self.step = self.manifest.step

    @cached_property
    def frozen(self) -> "Checkpoint | None":
        """The weights that the run does not train, which all its checkpoints share."""
        if (stated := self.manifest.state.get("frozen")) is None:
            return None
        path = self.path.resolve().parents[1] / FROZEN / Path(str(stated["name"])).name
        if not path.is_dir():
            raise DamagedCheckpoint(
                self.path, f"its frozen weights belong in {path}. Copy the whole run folder"
            )
        if (base := Checkpoint(path)).digest != stated["digest"]:
            raise DamagedCheckpoint(self.path, f"{path} holds other frozen weights than it was trained on")
        return base

    @property
    def digest(self) -> str:
        return _checksum({name: file.sha256 for name, file in self.manifest.files.items()})

    def entries(self, section: str) -> dict[str, TensorEntry]:
        """The tensors of a section by name, including the frozen weights."""
        shared = self.frozen.manifest.tensors.get(section, {}) if self.frozen else {}
        return shared | self.manifest.tensors.get(section, {})

    def _read_manifest(self) -> Manifest:
        try:
            content = json.loads((self.path / MANIFEST).read_bytes())
        except OSError as error:
            raise self._unreadable(MANIFEST, error) from None
        except (ValueError, RecursionError):
            empty = not (self.path / MANIFEST).stat().st_size
            raise DamagedCheckpoint(self.path, f"{MANIFEST} is {'empty' if empty else 'not JSON'}") from None
        if not isinstance(content, dict) or content.pop("checksum", None) != _checksum(content):
            raise DamagedCheckpoint(self.path, f"{MANIFEST} does not match its checksum")
        if (content.get("format"), content.get("format_version")) != (FORMAT, FORMAT_VERSION):
            raise UserError(
                f"{self.path} has format version {content.get('format_version')}, and this megalm reads "
                f"version {FORMAT_VERSION}. Upgrade megalm."
            )
        try:
            return Manifest.model_validate(content)
        except ValidationError as error:
            raise DamagedCheckpoint(self.path, f"in {MANIFEST}, {error.errors()[0]['msg']}") from None

    def _is_only_remote(self, name: str) -> bool:
        return not (self.path / name).exists() and (self.path / REMOTE_SOURCE).exists()

    def local_file(self, name: str) -> Path:
        """The path of one of the checkpoint's files, which is downloaded first if it is only in object storage."""
        if self._is_only_remote(name):
            url = f"{(self.path / REMOTE_SOURCE).read_text(encoding='utf-8')}/{name}"
            files, path = open_file_system(url)
            try:
                content = files.cat_file(path)
            except Exception as error:  # Each storage client has classes of its own.
                raise RunFailed(f"{url} cannot be downloaded ({type(error).__name__}). Try again.") from None
            if hashlib.sha256(content).hexdigest() != self.manifest.files[name].sha256:
                with suppress(FileNotFoundError):  # Another rank may have found it first.
                    (self.path / REMOTE_SOURCE).rename(self.path / REMOTE_DAMAGE)
                raise RunFailed(
                    f"{url} does not match its checksum. The next job will use an earlier checkpoint."
                )
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            replace_file(self.path / name, content)
        return self.path / name

    def check_files(self, names: Iterable[str], *, read_tensors: bool = True) -> None:
        """Raise DamagedCheckpoint unless these files are intact. Without `read_tensors`, only sizes are checked for
        tensors.
        """
        for name in names:
            entry = self.manifest.files[name]
            if self._is_only_remote(name):  # It is checked when it is downloaded.
                continue
            try:
                with (self.path / name).open("rb") as file:
                    size = os.fstat(file.fileno()).st_size
                    if size != entry.bytes:
                        raise DamagedCheckpoint(self.path, f"{name} has {size:,} bytes, not {entry.bytes:,}")
                    read = read_tensors or not entry.boxes
                    if read and hashlib.file_digest(file, "sha256").hexdigest() != entry.sha256:
                        raise DamagedCheckpoint(self.path, f"{name} does not match its checksum")
            except OSError as error:
                raise self._unreadable(name, error) from None

    def _unreadable(self, name: str, error: OSError) -> UserError:
        if isinstance(error, PermissionError):  # No damage, so no reason to fall back to an older one.
            return UserError(f"{self.path / name} cannot be read: {error.strerror}. Fix its permissions.")
        missing = isinstance(error, FileNotFoundError)
        return DamagedCheckpoint(self.path, f"{name} is missing" if missing else f"{name}: {error.strerror}")
