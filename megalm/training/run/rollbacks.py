"""Recovering from a divergence: which checkpoint to go back to, and which batches to skip."""

import logging

from megalm.config import Config
from megalm.runtime.errors import RunFailed
from megalm.runtime.world import World
from megalm.training import Diverged
from megalm.training.run.folder import RunFolder

_log = logging.getLogger(__name__)

_MEMORY_STEPS = 1000


class Rollbacks:
    def __init__(self, world: World, folder: RunFolder) -> None:
        self._world = world
        self._folder = folder
        self._steps: list[int] = []
        self._last_target: int | None = None

    def plan(self, config: Config, diverged: Diverged, back_to: int) -> Config:
        """Return the config of the next attempt, which resumes as any job would and skips the offending batches.

        `back_to` is the step of the newest checkpoint.
        """
        checkpoints, last_bad = self._folder.checkpoints, diverged.step
        recent = [step for step in self._steps if abs(diverged.step - step) < _MEMORY_STEPS]
        if len(recent) >= config.guard.max_rollbacks:
            self._world.first(lambda: self._folder.note_rollback(diverged, back_to, None))
            tried = f" {len(recent)} rollback(s) did not help." if recent else ""
            raise RunFailed(
                f"{diverged}{tried} The checkpoints in {checkpoints.path} are kept. Try a lower optim.lr in a new "
                "run.dir, with run.resume_from naming one of them."
            ) from None
        older = [step for step in self._world.first(checkpoints.steps) if step < back_to]
        if diverged.at_once and back_to == self._last_target and older:
            # Two different batches have failed on these weights, so the harm was done before they were saved.
            aside = self._world.first(lambda: str(checkpoints.set_aside(back_to, "diverged")))
            _log.warning("The weights of step %d are bad already, and are kept as %s.", back_to, aside)
            last_bad, back_to = back_to, older[-1]
        self._steps.append(diverged.step)
        self._last_target = back_to
        skipped = list(range(max(back_to + 1, last_bad - config.guard.skip_batches + 1), last_bad + 1))
        self._world.first(lambda: self._folder.note_rollback(diverged, back_to, skipped))
        _log.warning(
            "%s Rolling back to step %d, and leaving out steps %d to %d.",
            diverged,
            back_to,
            skipped[0],
            last_bad,
        )
        return config.replace("train", skip_steps=sorted({*config.train.skip_steps, *skipped}))
