"""The callback that follows a replay: it keeps each step's loss, watches the last few steps, and ends the job."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any, cast

import torch

import mpu
from megalm.config import Config
from megalm.runtime import generators
from megalm.runtime.errors import Interrupted, UserError
from megalm.tasks import TokenTask
from megalm.tools.replay.explaining import Explanation, explain
from megalm.tools.replay.history import History
from megalm.tools.replay.measuring import Measurement, StepWatch
from megalm.tools.replay.records import Row, job_of
from megalm.training import Callback, Guard, Loop, Request, StepResult, loss_factors
from megalm.training.run.changes import show_data

_log = logging.getLogger(__name__)

_STEPS_BEFORE, _FEWEST_STEPS_BEFORE = 8, 3
_PROGRESS_SECONDS = 10


class Done(Exception):
    """Raised on all ranks after the replay's last step, so that the job neither saves nor goes on."""


class Probe(Callback):
    """With `samples`, it explains the history's step and reads that many of them.

    `noise` is the relative size of a random change to the first weights, which stands for another rounding.
    """

    def __init__(self, history: History, *, samples: int = 0, noise: float = 0.0) -> None:
        self._history, self._samples, self._noise = history, samples, noise
        self.rows: dict[int, Row] = {}
        self.configs: list[Config] = []  # The resolved config of each job.
        self.start_step: int | None = None
        self.explanation: Explanation | None = None
        self._before: dict[int, Measurement] = {}
        self._watch: StepWatch | None = None
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def start(self, loop: Loop) -> None:
        """It is called again for each phase or config on the way, and after the micro-batch has been halved."""
        history, step = self._history, loop.progress.step
        # A replay is there to look at a divergence, so it must not roll back.
        loop.callbacks = [callback for callback in loop.callbacks if not isinstance(callback, Guard)]
        loop.skip_steps = set(history.skip_steps)
        task = cast(TokenTask, loop.task)
        self.configs.append(task.config)
        self._check_data(task, step + 1)
        if self.start_step in (None, step):
            self._check_start(step)
            self.start_step = step
            if self._noise:
                _disturb_weights(loop, self._noise)
            skipped = sum(own < history.step for own in history.skip_steps)
            if self._samples and history.step - 1 - step - skipped < _FEWEST_STEPS_BEFORE:
                self._measure_other_batches(loop)
        self._watch_next_step(loop)

    def _check_start(self, step: int) -> None:
        history = self._history
        is_known = history.checkpoint or history.jobs[0].job
        if step >= history.step or (is_known and step != history.start):
            raise UserError(
                f"The checkpoint that the run branched from is at step {step:,}, so it does not lead to step "
                f"{history.step:,} of this run. Check run.resume_from."
            )

    def _check_data(self, task: TokenTask, step: int) -> None:
        now, then = task.corpora.identity(), job_of(self._history.jobs, step).data
        if then is None:
            return
        if now["tokenizer"] != then["tokenizer"]:
            raise UserError(
                "The tokenizer is not the one that the run had. Set data.tokenizer to RUN/tokenizer."
            )
        if _contents(now) != _contents(then):
            raise UserError(
                f"The data is not what the run read at step {step:,}, so its batches would not come back. It is "
                f"{show_data(now)}, and was {show_data(then)}. Restore it, or name a copy in an override."
            )

    def _measure_other_batches(self, loop: Loop) -> None:
        """Too few steps lie between the checkpoint and the step, so later batches stand in. Nothing is updated."""
        later = range(self._history.step + 1, loop.last_step + 1)
        for step in later[:_FEWEST_STEPS_BEFORE]:
            watch = StepWatch(loop, step)
            batches = loop.task.micro_batches(step)
            factors = loss_factors(loop.task, batches)[1]
            with generators.preserved():
                loop.backend.differentiate(batches, loop.task.loss_sums, factors, training=True)
            self._before[step] = watch.finish()
            loop.world.tick()

    def _watch_next_step(self, loop: Loop) -> None:
        history, step = self._history, loop.progress.step + 1
        skipped = sum(step < own < history.step for own in history.skip_steps)
        is_near = step <= history.step and history.step - step - skipped <= _STEPS_BEFORE
        if self._samples and is_near and step not in loop.skip_steps and step <= loop.final_step:
            self._watch = StepWatch(loop, step)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        history, step = self._history, loop.progress.step
        if Request.STOP in result.requests:
            raise Interrupted(f"The replay was stopped after step {step:,}.")
        if result.skipped != "skip_steps":
            self.rows[step] = Row(
                step=step, loss=result.loss, grad_norm=result.grad_norm, lr=result.lr, skipped=result.skipped
            )
        if (watch := self._watch) is not None:
            measurement, self._watch = watch.finish(result.grad_norm), None
            if step == history.step:
                task, before = cast(TokenTask, loop.task), [self._before[own] for own in sorted(self._before)]
                self.explanation = explain(task, loop.world, watch, measurement, before, self._samples)
            elif result.skipped is None:
                self._before[step] = measurement
        if step == history.stop:
            raise Done
        if time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            _log.info("At step %s of %s.", f"{step:,}", f"{history.stop:,}")
        self._watch_next_step(loop)

    def close(self) -> None:
        self._watch = None  # It would keep the model alive.


def _contents(data: Mapping[str, Any]) -> tuple[list[str], list[float]]:
    weights = data["weights"] or []
    return [own["content"] for own in data["sources"]], [
        round(own / math.fsum(weights), 12) for own in weights
    ]


@torch.no_grad()
def _disturb_weights(loop: Loop, size: float) -> None:
    for shard in loop.backend.state().shards["model"]:
        # The ranks that hold copies of a shard must change it alike.
        seed = mpu.make_key("drift", str(size), shard.box.name, *shard.box.offset) % 2**62
        noise = torch.rand(shard.tensor.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        shard.tensor.mul_(1 + size * (2 * noise.to(shard.tensor.device) - 1))
    loop.backend.adopt()
