"""A checkpoint's manifest, which lists its tensors and files with their checksums."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError, model_validator

from megalm.runtime.errors import UserError
from megalm.runtime.files import replace_file

MANIFEST = "manifest.json"
FROZEN = "frozen"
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

    def check_files(self, names: Iterable[str], *, read_tensors: bool = True) -> None:
        """Raise DamagedCheckpoint unless these files are intact. Without `read_tensors`, only sizes are checked for
        tensors.
        """
        for name in names:
            entry = self.manifest.files[name]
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
