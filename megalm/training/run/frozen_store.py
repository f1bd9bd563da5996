"""The weights that a run does not train. They are saved once, so that its checkpoints are small."""

import shutil
from pathlib import Path
from typing import Any

from megalm.checkpoint import FROZEN, Checkpoint, CheckpointFolder, CheckpointWriter
from megalm.config import Config
from megalm.contracts import State
from megalm.runtime.errors import RunFailed, UserError
from megalm.training import Loop
from megalm.training.run.folder import RunFolder
from megalm.training.run.origin import Origin


class FrozenWeights:
    """Writes the frozen weights before the first checkpoint that refers to them."""

    def __init__(self, names: set[str], config: Config, folder: RunFolder, origin: Origin | None) -> None:
        self._names, self._config, self._lock = names, config, folder.lock
        self._disks = folder.disks
        self._folder = CheckpointFolder(folder.path / FROZEN)
        self._step = origin.step if origin else 0
        saved = origin.checkpoint.frozen if origin and origin.checkpoint and origin.kind == "resume" else None
        self._saved = saved if saved and set(saved.entries("model")) == names else None

    def set_aside(self, loop: Loop, state: State) -> State:
        """Return `state` with a reference in place of the frozen weights. If the run folder is lost, it keeps them."""
        if not self._names or loop.world.first(self._lock.is_lost):
            return state
        weights = state.shards["model"]
        if self._saved is None:
            path = self._folder.of_step(self._step)
            loop.world.each(lambda: self._clear(path) if self._disks.leads else None)
            writer = CheckpointWriter(
                self._folder, loop.world, self._config.checkpoint, lock=self._lock, disks=self._disks
            )
            frozen = [shard for shard in weights if shard.box.name in self._names]
            writer.save(self._step, State({"model": frozen}), wait=True, prune=False)
            writer.close()
            self._saved = loop.world.each(lambda: Checkpoint(path))
        reference: dict[str, Any] = {"name": self._saved.path.name, "digest": self._saved.digest}
        trained = [shard for shard in weights if shard.box.name not in self._names]
        return State({**state.shards, "model": trained}, {**state.values, "frozen": reference})

    def _clear(self, path: Path) -> None:
        """Remove frozen weights that an earlier job left for this step. No checkpoint can refer to them."""
        if path.exists():
            try:
                Checkpoint(path)
            except UserError:
                raise RunFailed(
                    f"{path} is not megalm's, and the run's frozen weights belong there. Move it."
                ) from None
            shutil.rmtree(path)
        self._folder.sweep()
