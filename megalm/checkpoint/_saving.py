"""Saving: every rank writes its share to a staging folder, and one rename then commits them all."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from megalm.checkpoint._folder import CheckpointFolder
from megalm.checkpoint._manifest import Manifest, describe_file, write_manifest
from megalm.checkpoint._pieces import Piece, Snapshot, own_pieces, write_pieces
from megalm.config import CheckpointConfig
from megalm.contracts import State
from megalm.errors import RunFailed, UserError
from megalm.files import disk_errors
from megalm.world import World

_log = logging.getLogger(__name__)


def bytes_to_write(state: State) -> int:
    """This rank's share of a checkpoint of `state`."""
    return sum(piece.tensor.nbytes for piece in own_pieces(state.shards))


class CheckpointWriter:
    """Every rank makes one and calls it alike.

    `before_commit` runs on rank 0 with the staging folder. It may add files, or raise to call the save off.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        world: World,
        config: CheckpointConfig,
        before_commit: Callable[[Path], None] = lambda staging: None,
    ) -> None:
        self._folder = folder
        self._config = config
        self._before_commit = before_commit
        self.after_commit: Callable[[int], None] = lambda step: None  # On rank 0.
        self._tick = world.tick
        self._world: World | None = None
        self._snapshot = Snapshot()
        self._prune = True
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def reserve(self, state: State) -> None:
        """Take the memory that background saves need now, when a lack of it loses no work."""
        if self._config.background:
            self._snapshot.take(own_pieces(state.shards))

    def save(self, step: int, state: State, *, wait: bool = False, prune: bool = True, **facts: Any) -> None:
        """Save `state`, with the manifest's `config` and `valid_loss` as `facts`.

        In the background, it returns once the state is copied. A failure then shows in `failed`, and is
        raised by the next `save` or `wait`.
        """
        self.wait()
        world = self._world = self._world or World()  # Its own, for its own thread.
        pieces = own_pieces(state.shards)
        self._prune = prune
        facts = {**facts, "step": step, "state": state.values}
        if wait or not self._config.background:
            self._write(world, pieces, facts)
            return
        self._thread = threading.Thread(
            target=self._write_in_background,
            args=(world, self._snapshot.take(pieces), facts),
            name="save",
            daemon=True,
        )
        self._thread.start()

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
        if self._world is not None:
            self._world.close()
            self._world = None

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

        staging = self._folder.path / world.first(reporting(lambda: self._folder.new_staging().name))
        try:
            receipts = world.gather(
                world.each(reporting(lambda: write_pieces(staging, world.rank, pieces, self._tick)))
            )
            world.first(reporting(lambda: self._commit(staging, receipts, facts)))
        except RunFailed:  # All ranks have stopped writing by now.
            if world.rank == 0:
                shutil.rmtree(staging, ignore_errors=True)
            raise
        _log.info("Saved %s in %.1f s.", self._folder.of_step(step), time.monotonic() - started)

    def _commit(self, staging: Path, receipts: Sequence[Mapping[str, Any]], facts: Mapping[str, Any]) -> None:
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
        self._folder.commit(staging, facts["step"])
        self.after_commit(facts["step"])
        try:
            if self._prune:
                self._folder.prune(self._config)
        except (OSError, UserError) as error:  # Too many checkpoints are no reason to stop a run.
            _log.warning("Old checkpoints could not be pruned: %s", error)
