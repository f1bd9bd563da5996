"""One training step. The device runs all of it before the host reads anything back."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.contracts import Backend, Batch, Task


class Request(enum.Enum):
    """What a callback on any one rank can ask all ranks to do after the current step."""

    SAVE = enum.auto()
    """Save a checkpoint, and go on."""
    STOP = enum.auto()
    """Save a checkpoint, and end the job."""


@dataclass(frozen=True)
class StepResult:
    """The outcome of one training step, which is the same on every rank."""

    requests: frozenset[Request]
    skipped: Literal["overflow", "no_targets", "skip_steps"] | None = None
    """Why the weights were not updated, or None if they were."""
    loss: float = 0.0
    """The weighted sum of the loss terms over the global batch."""
    terms: dict[str, float] = field(default_factory=dict)
    """Each loss term's mean by name, without its weight."""
    grad_norm: float = 0.0
    """The global gradient norm before clipping."""
    lr: float = 0.0
    """The learning rate of this step."""
    loss_scale: float | None = None
    """The loss scale of this step in fp16, and otherwise None."""
    at_lowest_scale: bool = True
    tokens: int = 0
    """The number of target tokens in the global batch."""
    tallies: Sequence[int] = ()


def loss_factors(task: Task, batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
    """Return the task's counts over the global batch, and each loss term's weight divided by its count."""
    counts = _over_replicas(torch.stack([task.counts(batch) for batch in batches]).sum(0))
    pairs = zip(task.terms, counts.clamp(min=1), strict=False)
    return counts, torch.stack([term.weight / count for term, count in pairs])


def launch_step(
    task: Task, backend: Backend, batches: Sequence[Batch]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queue a step on the device. Returns this rank's loss sums, the global counts, the norm and the overflow flag."""
    counts, factors = loss_factors(task, batches)

    def recount() -> Tensor | None:
        nonlocal counts
        if (late := task.late_counts()) is None:
            return None
        guessed, counts = counts, _over_replicas(late)
        return torch.where(counts[0] > 0, guessed[0] / counts[0], 0).float()

    sums, grad_norm, overflow = backend.step(batches, task.loss_sums, factors, counts[0] == 0, recount)
    return sums, counts, grad_norm, overflow


def _over_replicas(counts: Tensor) -> Tensor:
    if mpu.get_data_parallel_world_size() > 1:
        # Over all ranks, of which one counts for each replica. In the data group, this sum would queue behind
        # the all-gather of the weights, and the forward pass could not overlap that.
        counts = counts * (mpu.get_model_parallel_rank() == mpu.get_pipeline_parallel_rank() == 0)
        dist.all_reduce(counts)
    return counts


def read_step(
    task: Task, backend: Backend, launched: tuple[Tensor, Tensor, Tensor, Tensor], requests: set[Request]
) -> StepResult:
    """Wait for a launched step, read its results, and tell the backend whether it was applied."""
    sums, counts, grad_norm, overflow = launched
    own_sums = sums.double() * (mpu.get_model_parallel_rank() == 0)  # The group's other ranks hold copies.
    totals, agreed = share(own_sums, requests)
    gradient_facts = torch.stack([grad_norm, overflow.float()]).double()
    norm, overflowed, *sizes = torch.cat([gradient_facts, counts]).tolist()
    terms = {
        term.name: total / (size or 1) for term, total, size in zip(task.terms, totals, sizes, strict=False)
    }
    result = StepResult(
        agreed,
        skipped="no_targets" if not sizes[0] else "overflow" if overflowed else None,
        loss=sum(term.weight * terms[term.name] for term in task.terms),
        terms={name: mean for (name, mean), size in zip(terms.items(), sizes, strict=False) if name and size},
        grad_norm=norm,
        lr=backend.lr,
        loss_scale=backend.loss_scale,
        at_lowest_scale=not backend.can_lower_loss_scale,
        tokens=math.ceil(sizes[0]),
        tallies=[int(size) for size in sizes],
    )
    backend.finish_step(bool(overflowed), applied=result.skipped is None)
    return result


def share(values: Tensor, requests: set[Request]) -> tuple[list[float], frozenset[Request]]:
    """All-reduce `values` and all ranks' requests in one collective."""
    message = torch.cat([values, values.new_tensor([request in requests for request in Request])])
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(message)
    numbers = message.tolist()
    asked = zip(Request, numbers[len(values) :], strict=True)
    return numbers[: len(values)], frozenset(request for request, count in asked if count)
