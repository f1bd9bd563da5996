"""Trainer's clock, which counts micro-batches, and its log lines."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist

from megalm.frontends.modules import Feed
from megalm.runtime.logs import log_to_stderr
from megalm.training import Callback, Loop, StepResult

_log = logging.getLogger(__name__)
_of_any_rank = logging.getLogger("megalm.ranks")
_of_any_rank.setLevel(logging.INFO)


def log_dist(message: Any, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the listed ranks, on all if -1 is among them, and by default on rank 0."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    log_to_stderr(rank == 0, unless_configured=True)
    if {rank, -1} & set([0] if ranks is None else ranks):
        _of_any_rank.log(level, "[Rank %d] %s", rank, message)


class Clock(Callback):
    """It keeps the `iteration` and `epoch` of `trainer`, which stands at `step`. It must be the first callback."""

    def __init__(self, trainer: Any, feed: Feed, step: int, steps: int) -> None:
        self._trainer, self._feed = trainer, feed
        self._offset = trainer.iteration - feed.passes(step)
        self.before = trainer.iteration
        self.total = self._offset + feed.passes(steps)

    @property
    def iteration(self) -> int:
        return self._trainer.iteration

    def after_step(self, loop: Loop, result: StepResult) -> None:
        self.before = self.iteration
        self._trainer.iteration = self._offset + self._feed.passes(loop.progress.step)
        self._trainer.epoch = (loop.progress.step - 1) // self._feed.steps_per_epoch

    def has_passed(self, interval: int | None) -> bool:
        """Whether the last update has reached a multiple of `interval`."""
        return bool(interval and self.iteration // interval > self.before // interval)


class LogLines(Callback):
    def __init__(self, clock: Clock, interval: int | None) -> None:
        self._clock, self._interval = clock, interval
        self._since = clock.iteration
        self._loss = self._items = self._seconds = 0.0

    def after_step(self, loop: Loop, result: StepResult) -> None:
        clock = self._clock
        self._seconds += loop.step_seconds
        if result.skipped:
            loss = result.loss
            cause = "the gradient is not finite" if math.isfinite(loss) else f"the loss is {loss}"
            cause = "the batch has no labels" if result.skipped == "no_targets" else cause
            scale = f" at loss scale {result.loss_scale:g}" if result.loss_scale else ""
            _log.warning("Skipping the update at iteration %d: %s%s.", clock.iteration, cause, scale)
        else:
            self._loss += result.loss * result.tokens
            self._items += result.tokens
        if not self._interval:
            loop.timers.collect()  # Or GPU events would pile up.
        elif clock.has_passed(self._interval):
            self._write(loop, result)
            self._since, self._loss, self._items, self._seconds = clock.iteration, 0.0, 0.0, 0.0

    def _write(self, loop: Loop, result: StepResult) -> None:
        clock, loss = self._clock, self._loss / self._items if self._items else math.nan
        each = 1000 / (clock.iteration - self._since)
        line = (
            f" iteration {clock.iteration:8d}/{clock.total:8d} | elapsed time per iteration (ms): "
            f"{self._seconds * each:.1f} | learning rate {float(result.lr):.3E} | loss {loss:.6E} |"
        )
        _log.info("%s%s", line, f" loss scale {result.loss_scale:.1f} |" if result.loss_scale else "")
        phases = dict.fromkeys(("forward", "backward", "optimizer"), 0.0) | loop.timers.collect()
        phases.pop("data", None)
        _log.info(
            "time (ms) | %s", " | ".join(f"{name}: {total * each:.2f}" for name, total in phases.items())
        )
        loop.record({"step": clock.iteration, "train/loss": loss, "lr": float(result.lr)})


def log_evaluation(prefix: str | None, results: Mapping[str, Any]) -> None:
    metrics = [
        f", {name} {value:.3f}" if isinstance(value, int | float) else f", {name} {value}"
        for name, value in results.items()
        if name != "loss"
    ]
    _log.info(" validation loss at %s | %.4f%s", prefix, results["loss"], "".join(metrics))
