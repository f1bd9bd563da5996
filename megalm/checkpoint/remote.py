"""A run's checkpoints in object storage.

    checkpoints/step_N.DIGEST/    the files of a checkpoint, as on a disk, and the run's logs up to that step
    frozen/step_N.DIGEST/         the frozen weights
    manifests/N.json              the checkpoints that the run has; the highest N is the one that counts

A manifest is written last, and only if its number is still free, which the store decides atomically. So a checkpoint
is either whole or not listed, and of two jobs that have read the same manifest, only one can write the next.
"""

import hashlib
import re
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from data_utils.storage import open_file_system
from megalm.checkpoint.retention import SavedWith, steps_to_keep
from megalm.config import CheckpointConfig
from megalm.runtime.errors import RunFailed, UserError

_FORMAT, _FORMAT_VERSION = "megalm-remote", 1
_MANIFESTS = "manifests"
_FOLDER = r"(checkpoints|frozen)/step_(\d{8,})\.[0-9a-f]{16}"
_Folder = Annotated[str, Field(pattern=f"^{_FOLDER}$")]


class TakenOver(RunFailed):
    """Another job has written the store's next manifest."""


class RemoteCheckpoint(BaseModel):
    """Where a checkpoint's files are, and what pruning needs to know of it."""

    folder: _Folder
    frozen: _Folder | None = None
    saved_with: SavedWith


class RunManifest(BaseModel):
    format: str = _FORMAT
    format_version: int = _FORMAT_VERSION
    run_id: str
    job_id: str = ""
    checkpoints: dict[int, RemoteCheckpoint] = {}


def remote_folder(checkpoint: Path) -> str:
    """The folder of a local checkpoint in the store. Another checkpoint of the same step gets another one."""
    digest = hashlib.sha256((checkpoint / "manifest.json").read_bytes()).hexdigest()
    return f"{checkpoint.parent.name}/{checkpoint.name}.{digest[:16]}"


class RemoteStore:
    """Any error of the storage client is raised as it is. The caller decides whether to try again."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._files, self._root = open_file_system(self.url)
        self._job_id = uuid.uuid4().hex
        self._committing = threading.Lock()
        self._number = 0  # Of the newest manifest that this job knows.
        self.manifest: RunManifest | None = None

    def _path(self, *parts: str) -> str:
        return "/".join([self._root, *parts])

    def sizes(self, folder: str) -> dict[str, int]:
        """The files under `folder`, by their names within it."""
        prefix = self._path(folder)
        found = self._files.find(prefix, detail=True)
        return {path.removeprefix(f"{prefix}/"): facts["size"] for path, facts in found.items()}

    def upload(self, source: Path, name: str) -> None:
        self._files.put_file(str(source), self._path(name))

    def write(self, name: str, content: bytes) -> None:
        self._files.pipe_file(self._path(name), content)

    def read(self, name: str) -> bytes:
        return self._files.cat_file(self._path(name))

    def read_manifest(self) -> RunManifest | None:
        """Read the newest manifest. With none, the store must be empty, since megalm will delete files in it."""
        # In this order, since another job may write the first manifest between the two listings.
        has_files = bool(self._files.find(self._root))
        numbers = [int(name[:-5]) for name in self.sizes(_MANIFESTS) if re.fullmatch(r"\d+\.json", name)]
        if not numbers:
            if has_files:
                raise UserError(f"{self.url} holds files that are no run of megalm's. Choose an empty place.")
            return None
        self._number = max(numbers)
        try:
            self.manifest = RunManifest.model_validate_json(self.read(self._manifest_name(self._number)))
        except ValidationError:
            raise UserError(
                f"{self.url}/{self._manifest_name(self._number)} is no manifest of megalm's."
            ) from None
        if (self.manifest.format, self.manifest.format_version) != (_FORMAT, _FORMAT_VERSION):
            raise UserError(f"{self.url} has format version {self.manifest.format_version}. Upgrade megalm.")
        return self.manifest

    @staticmethod
    def _manifest_name(number: int) -> str:
        return f"{_MANIFESTS}/{number:08d}.json"

    @property
    def checkpoints(self) -> dict[int, RemoteCheckpoint]:
        return self.manifest.checkpoints if self.manifest else {}

    def commit(self, run_id: str, checkpoints: Mapping[int, RemoteCheckpoint]) -> None:
        """Write the next manifest. From then on, any job that was writing to the store before cannot."""
        with self._committing:
            self._write_manifest(
                RunManifest(run_id=run_id, job_id=self._job_id, checkpoints=dict(checkpoints))
            )

    def _write_manifest(self, manifest: RunManifest) -> None:
        while True:
            name = self._manifest_name(self._number + 1)
            try:
                self._files.pipe_file(self._path(name), manifest.model_dump_json().encode(), mode="create")
                break
            except FileExistsError:
                if RunManifest.model_validate_json(self.read(name)).job_id != self._job_id:
                    raise TakenOver(
                        f"Another job is writing to {self.url}, so this one may not. Its own checkpoints are in its "
                        "run folder. End one of the two jobs, or give each its own checkpoint.remote."
                    ) from None
                self._number += 1  # An earlier try of this job arrived, and only its answer was lost.
        self._number, self.manifest = self._number + 1, manifest

    def add(self, run_id: str, step: int, checkpoint: RemoteCheckpoint, rules: CheckpointConfig) -> None:
        """Commit a checkpoint whose files are all there, and leave out those that the `rules` no longer keep."""
        listed = self.checkpoints | {step: checkpoint}
        kept = steps_to_keep({number: own.saved_with for number, own in listed.items()}, rules)
        self.commit(run_id, {number: listed[number] for number in sorted(kept | {max(listed)})})

    def delete_unlisted(self, before: int) -> None:
        """Delete the pruned checkpoints, and the unfinished uploads, of the steps before this one."""
        listed = {checkpoint.folder for checkpoint in self.checkpoints.values()}
        doomed: list[Any] = []
        for name in self.sizes("checkpoints"):
            match = re.match(f"{_FOLDER}(?=/)", f"checkpoints/{name}")
            if match and match[0] not in listed and int(match[2]) < before:
                doomed.append(self._path("checkpoints", name))
        if doomed:
            self._files.rm(doomed)
