"""The callback that decides when to save a checkpoint."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from megalm.checkpoint import CheckpointWriter
from megalm.config import EVALS_PREFIX
from megalm.contracts import State
from megalm.runtime.errors import RunFailed
from megalm.training.callbacks.controls import LOOK_SECONDS
from megalm.training.loop import Callback, Loop
from megalm.training.step import Request, StepResult


class Save(Callback):
    """Saves at an interval, on request, and when the run stops early. It must follow the callbacks that log.

    `state` gives what is saved, and `config` goes into each manifest.
    """

    def __init__(
        self,
        writer: CheckpointWriter,
        every: int,
        config: Mapping[str, Any],
        state: Callable[[Loop], State] = Loop.state,
        *,
        also_every: int = 0,
        at_start: bool = False,
    ) -> None:
        self._writer = writer
        self._every = every
        self._config = config
        self._state = state
        self._also_every, self._at_start = also_every, at_start
        self._updated = False
        self._next_look = 0.0

    def start(self, loop: Loop) -> None:
        def announce(step: int) -> None:
            for callback in loop.callbacks:
                callback.after_save(step)

        self._writer.after_commit = announce
        self._writer.connect()
        if self._every and (loop.progress.step // self._every + 1) * self._every < loop.final_step:
            self._writer.reserve(self._state(loop))
        if self._at_start:
            self._writer.save(
                loop.progress.step, self._state(loop), wait=True, prune=False, config=self._config
            )

    def requests(self) -> set[Request]:
        # Ranks learn of a background failure at different steps. This brings them to `save` together.
        return {Request.SAVE} if self._writer.failed or self._folder_looks_lost() else set()

    def _folder_looks_lost(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + LOOK_SECONDS
        return self._writer.has_lost_folder()

    def after_step(self, loop: Loop, result: StepResult) -> None:
        step = loop.progress.step
        early = loop.stopping and (step < loop.last_step or step == loop.stop_at)
        # Saving the same weights again must not push out the older ones that a rollback may need.
        self._updated |= self.is_news(loop, result)
        due = self.is_due(loop) and (self._updated or loop.stopping)
        if not (due or early or result.requests):
            return
        if name := loop.world.find(loop.backend.drifted_parameter()):
            raise RunFailed(
                f"At step {step}, ranks hold different values of {name}, which should be equal, so it was not "
                "saved. Suspect the hardware, or a layer that lacks an all-reduce."
            )
        for callback in loop.callbacks:
            callback.before_save()
        prefixes = ("valid_", EVALS_PREFIX)
        metrics = {key: value for key, value in loop.step_metrics.items() if key.startswith(prefixes)}
        facts = {"config": self._config, "valid_loss": metrics.get("valid_loss"), "metrics": metrics}
        number = self.checkpoint_number(loop)
        try:
            wait = loop.stopping or loop.world.first(self._writer.has_lost_folder)
            self._writer.save(number, self._state(loop), wait=wait, prune=self._updated, **facts)
        except RunFailed:
            if not loop.world.first(self._writer.has_lost_folder):
                raise
            self._writer.rescue(number, self._state(loop), **facts)
        self._updated = False

    def is_news(self, loop: Loop, result: StepResult) -> bool:
        """Whether this step changed anything that is worth a checkpoint."""
        return result.skipped is None

    def is_due(self, loop: Loop) -> bool:
        extra_save = self._every > 0 and (loop.new_best or loop.is_due(self._also_every))
        return loop.is_due(self._every) or extra_save

    def checkpoint_number(self, loop: Loop) -> int:
        """Return the number in the name of the checkpoint's folder."""
        return loop.progress.step

    def close(self) -> None:
        self._writer.close()
