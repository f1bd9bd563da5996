"""Validation and test losses, in which each token counts once on any layout, and downstream scores."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist

import mpu
from megalm.contracts import RunModel, Task
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.training.callbacks.guard import Diverged
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult


def evaluate(
    task: Task, forward: RunModel, world: World, split: str, *, with_scores: bool = True
) -> dict[str, float]:
    """Return the task's first loss term on the `split` "valid" or "test", and the task's own scores, such as BLEU.

    A task that counts bytes also gets bits per byte. With several data sources, each has its own metrics too.
    """
    sets = task.evaluation_sets(split)
    if not sets:
        return {}
    # [source, (tokens, bytes), (sum, count)]
    totals = torch.zeros(len(sets), 2, 2, dtype=torch.float64, device=world.device)
    for total, batches in zip(totals, sets.values(), strict=True):
        for batch in batches:
            sums = forward(batch, task.loss_sums)
            total[: len(sums), 0] += sums
            total[: len(sums), 1] += task.counts(batch)[: len(sums)]
            world.tick()
    if mpu.get_data_parallel_world_size() > 1:
        dist.all_reduce(totals, group=mpu.get_data_parallel_group())
    if (pipeline := mpu.get_pipeline_parallel_group()) is not None:  # Its last rank has the losses.
        dist.broadcast(totals, group=pipeline, group_src=pipeline.size() - 1)
    for name, targets in zip(sets, totals[:, 0, 1].tolist(), strict=True):
        if targets == 0:
            raise UserError(
                f"The {split} data {name} has no target tokens, so it has no loss. Give other data."
            )
    by_suffix = {"": totals.sum(0).tolist()}
    if len(sets) > 1:
        by_suffix.update({f"/{name}": total for name, total in zip(sets, totals.tolist(), strict=True)})
    losses = {f"{split}_loss{suffix}": loss / count for suffix, ((loss, count), _) in by_suffix.items()}
    if not with_scores or not all(map(math.isfinite, losses.values())):
        return losses
    for suffix, (_, (text_loss, byte_count)) in by_suffix.items():
        if byte_count > 0:
            losses[f"{split}_bpb{suffix}"] = text_loss / math.log(2) / byte_count
    return losses | {f"{split}_{key}": score for key, score in task.scores(split, forward, world).items()}


class Evaluate(Callback):
    """Validates at an interval."""

    def __init__(self, every: int) -> None:
        self._every = every

    def after_step(self, loop: Loop, result: StepResult) -> None:
        due = loop.is_due(self._every)
        if due and (losses := evaluate(loop.task, loop.backend.evaluate, loop.world, "valid")):
            if not math.isfinite(losses["valid_loss"]):
                raise Diverged(loop.progress.step, f"valid_loss is {losses['valid_loss']}")
            loop.record(losses)


class Evals(Callback):
    """Records the downstream `scores` of the live weights at an interval, and at most once a step."""

    def __init__(self, every: int, scores: Callable[[RunModel], dict[str, float]]) -> None:
        self._every, self._scores = every, scores
        self._scored_step: int | None = None

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if loop.is_due(self._every) and self._scored_step != loop.progress.step:
            self._scored_step = loop.progress.step
            if scores := self._scores(loop.backend.evaluate):
                loop.record(scores)


class FinalTest(Callback):
    """Scores the test data after the last step. It follows the save, so that it cannot cost the weights."""

    def after_step(self, loop: Loop, result: StepResult) -> None:
        due = loop.progress.step == loop.last_step
        if due and (losses := evaluate(loop.task, loop.backend.evaluate, loop.world, "test")):
            loop.record(losses)
