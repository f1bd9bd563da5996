"""Keeping a run folder and `checkpoint.remote` in step: fetching before a job loads, and uploading after it saves."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from data_utils.errors import DataError
from megalm.checkpoint import Checkpoint, CheckpointFolder, DamagedCheckpoint
from megalm.checkpoint.manifest import MANIFEST, REMOTE_DAMAGE, REMOTE_SOURCE
from megalm.checkpoint.remote import RemoteCheckpoint, RemoteStore, remote_folder
from megalm.checkpoint.uploading import RUN_FILES, Uploader, describe_failure
from megalm.config import Config
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import replace_file
from megalm.runtime.world import World
from megalm.training import Callback, Request
from megalm.training.run.folder import RunFolder, run_id

_log = logging.getLogger(__name__)

_T = TypeVar("_T")


class RemoteRun(Callback):
    """Every rank has one. The first rank of each disk talks to the store, and only rank 0 commits to it.

    A fetched checkpoint begins as its manifest and its small files. A rank then downloads each tensor file that it
    needs, so no host needs room for all of them.
    """

    def __init__(self, config: Config, folder: RunFolder, world: World) -> None:
        assert config.checkpoint.remote is not None
        self._rules, self._folder, self._world = config.checkpoint, folder, world
        self._url = config.checkpoint.remote
        self._store = world.each(lambda: RemoteStore(self._url))
        self._uploader: Uploader | None = None
        self._is_writer = False  # Once it is, the manifest that rank 0 holds is the newest.
        self._has_claimed = False
        if config.checkpoint.deploy and not folder.disks.is_shared:
            raise UserError(
                "checkpoint.deploy needs a run folder that all hosts share. Export the run afterwards."
            )

    def _reaching(self, action: Callable[[], _T]) -> Callable[[], _T]:
        def run() -> _T:
            try:
                with self._world.taking_its_time():
                    return action()
            except (UserError, RunFailed, DataError):
                raise
            except Exception as error:  # Each storage client has classes of its own.
                raise UserError(
                    f"checkpoint.remote, {self._url}, cannot be used ({describe_failure(error)}). Check the bucket, "
                    "the credentials in the environment, and the network."
                ) from None

        return run

    def _on_each_disk(self, action: Callable[[], Any]) -> None:
        self._world.each(self._reaching(action) if self._folder.disks.leads else lambda: None)

    def fetch(self) -> None:
        """Make the store's newest checkpoint loadable on all disks, unless the run folder has a newer one."""
        world, local = self._world, self._folder.checkpoints
        world.first(self._reaching(self._read_store))
        if not self._folder.disks.is_shared:
            self._complete_from_all_disks()
        listed = world.first(
            lambda: [(step, own.model_dump(mode="json")) for step, own in self._store.checkpoints.items()]
        )
        newest_here = max(world.first(local.steps), default=-1)
        # An older one is there to fall back to, if the newest is damaged or has diverged.
        for step, values in sorted(listed)[-2:]:
            if (
                step > newest_here
                or world.first(local.of_step(step).exists)
                or not self._folder.disks.is_shared
            ):
                entry = RemoteCheckpoint.model_validate(values)
                self._on_each_disk(lambda: self._link(entry, with_run_files=step > newest_here))  # noqa: B023

    def _read_store(self) -> None:
        if self._is_writer or (manifest := self._store.read_manifest()) is None:
            return
        if manifest.run_id != run_id(self._folder.path):
            if self._folder.checkpoints.steps():
                raise UserError(
                    f"{self._url} holds another run than {self._folder.path}. Give this run its own checkpoint.remote, "
                    "or resume that one in an empty run.dir."
                )
            self._folder.take_run_id(manifest.run_id)

    def _complete_from_all_disks(self) -> None:
        """Upload the checkpoints that an earlier job left spread over the hosts. Set aside those with lost parts."""
        world, local, leads = self._world, self._folder.checkpoints, self._folder.disks.leads
        newest_there = world.first(lambda: max(self._store.checkpoints, default=-1))
        later = world.union(step for step in local.steps() if step > newest_there)
        for step in later:
            found = world.gather([_local_copy(local.of_step(step))] if leads else [])
            copies = [_LocalCopy(*copy) if copy else None for of_rank in found for copy in of_rank]
            if _add_up_to_a_checkpoint(copies):
                self.stop_uploading()
                self.claim(step)
                self.finish(required=True)
            elif leads and local.of_step(step).exists():
                _log.warning(
                    "Some hosts lack their part of step %d, which is kept as %s.", step, local.set_aside(step)
                )

    def _link(self, entry: RemoteCheckpoint, *, with_run_files: bool) -> None:
        for folder in filter(None, (entry.frozen, entry.folder)):
            checkpoints = CheckpointFolder(self._folder.path / Path(folder).parent)
            step = int(Path(folder).stem.removeprefix("step_"))
            path = checkpoints.of_step(step)
            if (copy := _local_copy(path)) and copy.remote_folder == folder:
                self._mark(path, folder)
                continue
            if path.exists():
                _log.warning(
                    "%s differs from %s, and is kept as %s.", path, self._url, checkpoints.set_aside(step)
                )
            staging = checkpoints.new_staging()
            replace_file(staging / MANIFEST, self._store.read(f"{folder}/{MANIFEST}"))
            self._mark(staging, folder)
            checkpoints.commit(staging, step)
        if with_run_files and self._world.rank == 0:
            for name in self._store.sizes(f"{entry.folder}/run").keys() & set(RUN_FILES):
                self._folder.restore(name, self._store.read(f"{entry.folder}/run/{name}"))

    def _mark(self, path: Path, folder: str) -> None:
        """Note where the checkpoint's missing files are, and download those that hold no tensors."""
        checkpoint = Checkpoint(path)
        missing = [name for name in checkpoint.manifest.files if not (path / name).exists()]
        if missing and not (path / REMOTE_DAMAGE).exists():
            there = self._store.sizes(folder)
            if all(there.get(name) == checkpoint.manifest.files[name].bytes for name in missing):
                replace_file(path / REMOTE_SOURCE, f"{self._store.url}/{folder}")
                for name in missing:
                    if not checkpoint.manifest.files[name].boxes:
                        checkpoint.local_file(name)

    def claim(self, step: int) -> None:
        """Become the store's only writer, for a job that goes on from `step`, and upload what the store lacks."""
        if self._has_claimed:
            return

        def become_writer() -> list[int]:
            # A later checkpoint is one that this run has found damaged or diverged.
            kept = {number: own for number, own in self._store.checkpoints.items() if number <= step}
            self._store.commit(run_id(self._folder.path) or "", kept)
            return list(kept)

        newest_there = max(self._world.first(self._reaching(become_writer)), default=-1)
        self._has_claimed = self._is_writer = True
        if self._folder.disks.leads:
            local, own_id = (
                self._folder.checkpoints,
                run_id(self._folder.path) if self._world.rank == 0 else None,
            )
            self._uploader = Uploader(self._store, local, self._rules, own_id)
            for number in local.steps():
                if newest_there < number <= step and _local_copy(local.of_step(number)):
                    self._uploader.add(number)

    def before_next_attempt(self, diverged_step: int | None) -> None:
        """Prepare for loading a checkpoint again. That of `diverged_step` has been set aside, and must not return."""
        if diverged_step is not None:
            self.stop_uploading()
            self.claim(diverged_step - 1)
        if not self._folder.disks.is_shared:  # Each host gets the others' files from the store.
            self.finish(required=True)
            self.fetch()

    def after_commit(self, step: int) -> None:
        if self._uploader is not None:
            self._uploader.add(step)

    def requests(self) -> set[Request]:
        return {Request.STOP} if self._uploader and self._uploader.taken_over else set()

    def finish(self, *, required: bool) -> None:
        """Wait for the uploads. Those that do not end give an error if `required`, and otherwise a warning."""

        def wait() -> None:
            if self._uploader is None:
                return
            with self._world.taking_its_time():
                left = self._uploader.wait(self._rules.upload_timeout)
            if self._uploader.taken_over:
                raise self._uploader.taken_over
            if left:
                message = (
                    f"Step {max(left)} is saved in {self._folder.path}, but has not reached {self._url} within "
                    f"checkpoint.upload_timeout. Run the same command again on the same disks to upload it."
                )
                if required:
                    raise RunFailed(message)
                _log.warning(message)

        self._world.each(wait)

    def stop_uploading(self) -> None:
        if self._uploader is not None:
            self._uploader.close()
        self._uploader, self._has_claimed = None, False


class _LocalCopy(NamedTuple):
    """A disk's part of a checkpoint: its folder in the store, and the files that this disk lacks."""

    remote_folder: str
    missing: list[str]


def _local_copy(path: Path) -> _LocalCopy | None:
    """It is None if the checkpoint has no readable manifest."""
    try:
        files = Checkpoint(path).manifest.files
    except DamagedCheckpoint:
        return None
    return _LocalCopy(remote_folder(path), [name for name in files if not (path / name).exists()])


def _add_up_to_a_checkpoint(copies: Sequence[_LocalCopy | None]) -> bool:
    """Whether all disks have the same manifest, and each file is on at least one of them."""
    present = [copy for copy in copies if copy is not None]
    if len(present) < len(copies) or len({copy.remote_folder for copy in present}) > 1:
        return False
    return not set.intersection(*(set(copy.missing) for copy in present))
