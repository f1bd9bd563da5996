"""Noticing that a run has diverged, before the step is logged or saved."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

from megalm.config import GuardConfig
from megalm.runtime.errors import RunFailed
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult

_log = logging.getLogger(__name__)


class Diverged(RunFailed):
    """Raised on all ranks at the same `step`, so that they can roll back together.

    `at_once` says that no step had a good loss since the weights were loaded, so the weights may be at fault.
    `result` is that of the step, if it diverged before it could be logged.
    """

    def __init__(
        self, step: int, cause: str, *, at_once: bool = False, result: StepResult | None = None
    ) -> None:
        super().__init__(f"The run diverged at step {step}: {cause}.")
        self.step = step
        self.cause = cause
        self.at_once = at_once
        self.result = result


class Guard(Callback):
    def __init__(self, config: GuardConfig) -> None:
        self._config = config
        self._losses: deque[float] = deque(maxlen=config.spike_window)
        self._overflows = 0
        self._was_sound = False

    def start(self, loop: Loop) -> None:
        self._loop = loop

    def after_step(self, loop: Loop, result: StepResult) -> None:
        step = loop.progress.step
        if result.skipped == "no_targets":
            _log.warning("Step %d has no target tokens, so it changes nothing.", step)
        if result.skipped in ("no_targets", "skip_steps"):
            return
        if not math.isfinite(result.loss):
            raise Diverged(step, f"the loss is {result.loss}", at_once=not self._was_sound, result=result)
        self._check_overflows(loop, result)
        if self._config.spike and len(self._losses) == self._losses.maxlen:
            median = statistics.median(self._losses)
            if result.loss > self._config.spike * median:
                cause = f"the loss spiked to {result.loss:.4f} from a median of {median:.4f}"
                raise Diverged(step, cause, at_once=not self._was_sound, result=result)
        self._losses.append(result.loss)
        self._was_sound = True

    def before_save(self) -> None:
        """Check the weights themselves, since a step's loss comes from the weights before its update."""
        loop = self._loop
        weights = loop.backend.state().shards["model"]
        name = next((shard.box.name for shard in weights if not shard.tensor.sum().isfinite()), None)
        if name := loop.world.find(name):
            raise Diverged(loop.progress.step, f"{name} is not finite")

    def _check_overflows(self, loop: Loop, result: StepResult) -> None:
        incurable = result.skipped == "overflow" and result.at_lowest_scale
        self._overflows = self._overflows + 1 if incurable else 0
        if not incurable:
            return
        name = loop.world.find(loop.backend.nonfinite_gradient())
        cause = f"the gradient {'of ' + name if name else 'norm'} is not finite"
        if result.loss_scale is not None:
            cause += f" at the lowest loss scale, {result.loss_scale:g}"
        if self._overflows >= self._config.max_overflows:
            cause += f", for {self._overflows} step(s) in a row"
            raise Diverged(loop.progress.step, cause, result=result)
        _log.warning("Step %d is skipped: %s.", loop.progress.step, cause)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self._losses), "overflows": self._overflows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses.extend(state["losses"])
        self._overflows = state["overflows"]
