"""What a job starts from: its run's own checkpoint, run.resume_from's, or model.init_from's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from megalm.checkpoint import Checkpoint, CheckpointFolder, open_checkpoint
from megalm.config import Config, stored_config
from megalm.convert import CheckpointModel, StoredModel, open_model
from megalm.runtime.world import World


@dataclass(frozen=True)
class Origin:
    """Where a job starts. A "resume" and a "branch" have a `checkpoint`, and "weights" come from any stored model.

    The origin of a later phase is "planned" while that phase is checked in advance.
    """

    kind: Literal["resume", "branch", "weights", "planned"]
    model: StoredModel
    step: int
    checkpoint: Checkpoint | None = None

    @cached_property
    def config(self) -> Config | None:
        return stored_config(self.checkpoint.manifest.config) if self.checkpoint else None

    def takes(self, section: str, config: Config) -> bool:
        """Whether the job loads the "optimizer" or the "generators"."""
        if not (self.checkpoint and self.config) or section in config.checkpoint.skip_loading:
            return False
        same_optimizer = self.config.optim.name == config.optim.name
        return section in self.checkpoint.manifest.tensors and (section != "optimizer" or same_optimizer)


@contextmanager
def open_origin(
    config: Config, world: World, *, quick: bool = False, resume: bool = True
) -> Iterator[Origin | None]:
    """Without `resume`, the run's own checkpoints are ignored."""
    folder = Path(config.run.dir).expanduser()
    own = world.first(CheckpointFolder.of_run(folder).steps) if config.data.trains and resume else []
    if own == [0] and world.first(lambda: _began_alike(config, folder)):
        own = []  # Nothing has been learned yet, so nothing binds this job.
    if own or config.run.resume_from:
        path = folder if own else Path(config.run.resume_from or "").expanduser()
        with open_checkpoint(path, world, quick=quick) as checkpoint:
            yield Origin(
                "resume" if own else "branch", CheckpointModel(checkpoint), checkpoint.step, checkpoint
            )
    elif config.model.init_from:
        stated = config.model.model_dump(exclude_unset=True, exclude_none=True)
        with open_model(config.model.init_from, world, quick=quick, shape=stated) as model:
            yield Origin("weights", model, config.run.start_step)
    else:
        yield None


def _began_alike(config: Config, folder: Path) -> bool:
    with open_checkpoint(folder, quick=True) as checkpoint:
        return checkpoint.manifest.config["model"].get("init_from") in (None, config.model.init_from)
