"""Recovering from a divergence or a bad rank: which checkpoint to go back to, and which batches to skip."""

import logging

from megalm.config import Config
from megalm.runtime.errors import RunFailed
from megalm.runtime.world import World
from megalm.training import Diverged
from megalm.training.rank_check import BadRanks
from megalm.training.run.deploy import Deploy
from megalm.training.run.folder import RunFolder
from megalm.training.run.origin import open_origin
from megalm.training.run.remote import RemoteRun

_log = logging.getLogger(__name__)

_MEMORY_STEPS = 1000


class Rollbacks:
    def __init__(self, world: World, folder: RunFolder) -> None:
        self._world = world
        self._folder = folder
        self._steps: list[int] = []
        self._last_target: int | None = None
        self._suspects: set[int] = set()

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
            self._deploy_again(config)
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

    def undo_unchecked_steps(self, config: Config, bad: BadRanks, remote: RemoteRun | None) -> int:
        """Set aside the checkpoints after the last clean check, and return the step from which the run goes on.

        The job fails if it has rolled back for the same rank before. The next job then starts from that step too.
        """
        world, checkpoints = self._world, self._folder.checkpoints
        world.first(self._folder.lock.check)
        if remote is not None:
            remote.stop_uploading()

        had_later = max(world.first(checkpoints.steps), default=0) > bad.clean_step

        def set_aside() -> None:
            for step in reversed(checkpoints.steps()):
                if step > bad.clean_step:
                    aside = checkpoints.set_aside(step, "suspect")
                    _log.warning("Step %d came after the last clean check, and is kept as %s.", step, aside)

        world.each(set_aside if self._folder.disks.leads else lambda: None)
        if remote is not None:
            remote.before_next_attempt(bad.clean_step + 1)
            remote.fetch()  # The run folder may lack a checkpoint as old as that.
        if had_later:
            self._deploy_again(config)
        with open_origin(config, world, quick=True) as origin:  # A branch may be back at its parent's step.
            back_to = origin.step if origin else 0
        world.first(lambda: self._folder.note_rollback(bad, back_to, []))
        if not (config.guard.max_rollbacks and self._suspects.isdisjoint(bad.ranks)):
            raise RunFailed(
                f"{bad} Run the same command on other hardware. It will go on from step {back_to}, since the last "
                f"clean check was at step {bad.clean_step}."
            ) from None
        self._suspects.update(bad.ranks)
        _log.warning(
            "%s Rolling back to step %d. The last clean check was at step %d.", bad, back_to, bad.clean_step
        )
        return back_to

    def _deploy_again(self, config: Config) -> None:
        """The job may end before its next save, and must not leave weights that it has set aside in deployment."""
        if config.checkpoint.deploy:
            with self._world.taking_its_time():
                self._world.first(Deploy(config, self._folder, self._world).go_back)
