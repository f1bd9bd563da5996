"""Saving: every rank writes its shards to a staging folder, and one rename then commits them all."""

import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from megalm.checkpoint.folder import CheckpointFolder
from megalm.checkpoint.manifest import MANIFEST, Manifest, describe_file, write_manifest
from megalm.checkpoint.pieces import Piece, Snapshot, own_pieces, write_pieces
from megalm.config import CheckpointConfig
from megalm.contracts import State
from megalm.runtime.disks import Disks
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import disk_errors, replace_file
from megalm.runtime.locks import Lock
from megalm.runtime.world import World

_log = logging.getLogger(__name__)


def bytes_to_write(state: State) -> int:
    """The bytes that this rank writes in a checkpoint of `state`."""
    return sum(piece.tensor.nbytes for piece in own_pieces(state.shards))


class CheckpointWriter:
    """Writes checkpoints. Every rank creates one, and makes the same calls.

    `before_commit` runs on rank 0 with the staging folder. It may add files, or raise to cancel the save. `lock` is
    rank 0's lock on the run folder. Once that is lost, every save fails, and only `rescue` still writes.

    Where the ranks are spread over several `disks`, each disk gets its own ranks' files and the whole manifest.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        world: World,
        config: CheckpointConfig,
        before_commit: Callable[[Path], None] = lambda staging: None,
        lock: Lock | None = None,
        disks: Disks | None = None,
    ) -> None:
        self._disks = disks or Disks(world.rank == 0)
        self._folder = folder
        self._config = config
        self._before_commit = before_commit
        self._lock = lock
        self.after_commit: Callable[[int], None] = lambda step: None  # On rank 0.
        self.upload: Callable[[int], None] = lambda step: None  # On the first rank of each disk.
        self._world = world
        self._background_world: World | None = None
        self._snapshot = Snapshot()
        self._prune = True
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def connect(self) -> None:
        """Create the saving thread's process group now, so that a lack of sockets shows before any work is lost."""
        if self._config.background and self._background_world is None:
            self._background_world = World()

    def reserve(self, state: State) -> None:
        """Allocate the memory for background saves now, so that a lack of it shows before any work is lost."""
        if self._config.background:
            self._snapshot.take(own_pieces(state.shards))

    def save(self, step: int, state: State, *, wait: bool = False, prune: bool = True, **facts: Any) -> None:
        """Save `state`, with the manifest's `config` and `valid_loss` as `facts`.

        In the background, it returns once the state is copied. A failure then shows in `failed`, and is
        raised by the next `save` or `wait`.
        """
        self.wait()
        pieces = own_pieces(state.shards)
        self._prune = prune
        facts = {**facts, "step": step, "state": state.values}
        if wait or not self._config.background:
            self._write(self._world, pieces, facts)
            return
        self.connect()
        self._thread = threading.Thread(
            target=self._write_in_background,
            args=(self._background_world, self._snapshot.take(pieces), facts),
            name="save",
            daemon=True,
        )
        self._thread.start()

    def has_lost_folder(self) -> bool:
        """Whether the run folder's lock is lost. Only rank 0 can tell."""
        return self._lock is not None and self._lock.is_lost()

    def rescue(self, step: int, state: State, **facts: Any) -> NoReturn:
        """Save where no other job can be harmed after the run folder is lost, and then end the job.

        That place is the folder's new path if it was moved, and otherwise a new folder beside the old path.
        """
        lock, old = self._lock, self._folder.path.parent
        assert lock is not None

        def choose_folder() -> str:
            moved = lock.moved_to()
            return str(moved or old.absolute().with_name(f"{old.name}.rescued-{uuid.uuid4().hex[:6]}"))

        new = Path(self._world.first(choose_folder))
        writer = CheckpointWriter(self._folder.in_run(new), self._world, self._config, self._before_commit)
        writer.save(step, state, wait=True, prune=False, **facts)
        raise RunFailed(
            f"This job has lost {lock.what}, which was moved, removed or taken by another job. It has saved "
            f"step {step} in {new}, and stops. Go on from that folder."
        ) from None

    @property
    def failed(self) -> bool:
        return self._error is not None

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        self.wait()
        if self._background_world is not None:
            self._background_world.close()
            self._background_world = None

    def _write_in_background(self, world: World, pieces: Sequence[Piece], facts: Mapping[str, Any]) -> None:
        try:
            self._write(world, pieces, facts)
        except BaseException as error:
            self._error = error

    def _write(self, world: World, pieces: Sequence[Piece], facts: Mapping[str, Any]) -> None:
        step, started = facts["step"], time.monotonic()

        def reporting(action: Callable[[], Any]) -> Callable[[], Any]:
            what = f"Rank {world.rank} could not save step {step} in {self._folder.path}"
            return disk_errors(RunFailed, what, "Earlier checkpoints are intact.")(action)

        staging = self._folder.path / world.first(reporting(self._new_staging))
        try:
            if not self._disks.is_shared:
                world.each(reporting(lambda: staging.mkdir(parents=True, exist_ok=True)))
            receipt = world.each(
                reporting(lambda: write_pieces(staging, world.rank, pieces, self._world.tick))
            )
            receipts = world.gather_on_first(receipt)
            manifest = world.first(reporting(lambda: self._write_manifest(staging, receipts, facts)))
            world.each(reporting(lambda: self._commit(staging, step, manifest)))
        except RunFailed:  # All ranks have stopped writing by now.
            if self._disks.leads:
                shutil.rmtree(staging, ignore_errors=True)
            raise
        _log.info("Saved %s in %.1f s.", self._folder.of_step(step), time.monotonic() - started)

    def _check_lock(self) -> None:
        if self._lock is not None:
            self._lock.check()

    def _new_staging(self) -> str:
        self._check_lock()
        return self._folder.new_staging().name

    def _write_manifest(
        self, staging: Path, receipts: Sequence[Mapping[str, Any]], facts: Mapping[str, Any]
    ) -> str | None:
        """Returns its text, if other disks need it."""
        self._check_lock()
        self._before_commit(staging)
        tensors: dict[str, dict[str, Any]] = {}
        files = {name: entry for receipt in receipts for name, entry in receipt["files"].items()}
        for receipt in receipts:
            for section, entries in receipt["tensors"].items():
                tensors.setdefault(section, {}).update(entries)
        for path in sorted(staging.rglob("*")):
            if (name := path.relative_to(staging).as_posix()) not in files and path.is_file():
                files[name] = describe_file(path)
        write_manifest(staging, Manifest.model_validate({**facts, "tensors": tensors, "files": files}))
        return None if self._disks.is_shared else (staging / MANIFEST).read_text(encoding="utf-8")

    def _commit(self, staging: Path, step: int, manifest: str | None) -> None:
        if not self._disks.leads:
            return
        if manifest is not None and self._world.rank:
            replace_file(staging / MANIFEST, manifest)
        self._check_lock()
        self._folder.commit(staging, step)
        self.upload(step)
        if self._world.rank == 0:
            self.after_commit(step)
        try:
            if self._prune and not self.has_lost_folder():
                self._folder.prune(self._config, self._lock)
        except (OSError, UserError, RunFailed) as error:  # Too many checkpoints are no reason to stop a run.
            _log.warning("Old checkpoints could not be pruned: %s", error)
