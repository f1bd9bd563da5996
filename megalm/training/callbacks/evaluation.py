"""Validation and test losses, in which each token counts once on any layout."""

import math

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

    With several data sources, there is also a loss for each source.
    """
    sets = task.evaluation_sets(split)
    if not sets:
        return {}
    totals = torch.zeros(len(sets), 2, dtype=torch.float64, device=world.device)  # [source, (sum, count)]
    for total, batches in zip(totals, sets.values(), strict=True):
        for batch in batches:
            total[0] += forward(batch, task.loss_sums)[0]
            total[1] += task.counts(batch)[0]
            world.tick()
    if mpu.get_data_parallel_world_size() > 1:
        dist.all_reduce(totals, group=mpu.get_data_parallel_group())
    if (pipeline := mpu.get_pipeline_parallel_group()) is not None:  # Its last rank has the losses.
        dist.broadcast(totals, group=pipeline, group_src=pipeline.size() - 1)
    for name, targets in zip(sets, totals[:, 1].tolist(), strict=True):
        if targets == 0:
            raise UserError(
                f"The {split} data {name} has no target tokens, so it has no loss. Give other data."
            )
    by_key = {f"{split}_loss": totals.sum(0)}
    if len(sets) > 1:
        by_key.update({f"{split}_loss/{name}": total for name, total in zip(sets, totals, strict=True)})
    losses = {key: float(total[0] / total[1]) for key, total in by_key.items()}
    if not with_scores or not all(map(math.isfinite, losses.values())):
        return losses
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


class FinalTest(Callback):
    """Scores the test data after the last step. It follows the save, so that it cannot cost the weights."""

    def after_step(self, loop: Loop, result: StepResult) -> None:
        due = loop.progress.step == loop.last_step
        if due and (losses := evaluate(loop.task, loop.backend.evaluate, loop.world, "test")):
            loop.record(losses)
