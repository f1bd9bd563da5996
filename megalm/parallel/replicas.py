"""Keeping the copies of a parameter equal on all ranks that hold one, and noticing when they are not."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.contracts import LocalShard

_SMALL = 2**14  # Gradients with fewer elements travel together.


def sum_gradients(local_shards: Sequence[LocalShard]) -> None:
    """Add up those of which each copy has only a part."""
    for turn in range(max((len(held.summed_over) for held in local_shards), default=0)):
        by_group = defaultdict(list)
        for held in local_shards:
            if turn < len(held.summed_over) and held.tensor.grad is not None:
                by_group[held.summed_over[turn]].append(held.tensor.grad)
        for group, grads in by_group.items():
            _sum(grads, group)


def _sum(grads: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
    small = [grad for grad in grads if grad.numel() < _SMALL]
    flat = [torch.cat([grad.reshape(-1) for grad in small])] if small else []
    large = [grad for grad in grads if grad.numel() >= _SMALL]
    for summing in [dist.all_reduce(values, group=group, async_op=True) for values in large + flat]:
        summing.wait()
    if small:
        parts = flat[0].split([grad.numel() for grad in small])
        torch._foreach_copy_(small, [part.view_as(grad) for part, grad in zip(parts, small, strict=True)])


def _computed_by_each(held: LocalShard) -> bool:
    group = mpu.get_model_parallel_group()
    return group in held.copied_over and group not in held.summed_over


def share_replicated_gradients(local_shards: Sequence[LocalShard]) -> None:
    """Average, over the tensor group, the gradients that its ranks each computed in full.

    They are equal in theory. On GPUs, ranks may pick different kernels, and the copies would drift apart.
    """
    if grads := [
        held.tensor.grad for held in local_shards if held.tensor.grad is not None and _computed_by_each(held)
    ]:
        torch._foreach_div_(grads, mpu.get_model_parallel_world_size())
        _sum(grads, mpu.get_model_parallel_group())


def reduce_gradients_on_arrival(local_shards: Sequence[LocalShard], *, share: bool) -> None:
    """Both of these, the second if it is to `share`, where an engine takes each gradient as it is made."""

    def total(grad: Tensor) -> Tensor:
        return mpu.reduce_from_model_parallel_region(grad.float())

    for held in local_shards:
        if held.summed_over:
            held.tensor.register_hook(lambda grad: total(grad).to(grad.dtype))
        elif share and _computed_by_each(held):
            held.tensor.register_hook(
                lambda grad: (total(grad) / mpu.get_model_parallel_world_size()).to(grad.dtype)
            )


def find_drift(local_shards: Sequence[LocalShard]) -> str | None:
    """The first fp32 parameter on this rank whose copies differ in any bit."""
    by_group: dict[dist.ProcessGroup, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for held in local_shards:
        if held.copied_over:
            checksum = int(held.tensor.detach().view(torch.int32).sum(dtype=torch.int32))
            for group in held.copied_over:
                by_group[group][held.name] += checksum
    drifted: set[str] = set()
    for group, checksums in by_group.items():
        sums = torch.tensor(list(checksums.values()), device=local_shards[0].tensor.device)
        dist.all_reduce(extremes := torch.stack([sums, -sums]), dist.ReduceOp.MAX, group=group)
        drifted.update(name for name, gap in zip(checksums, extremes.sum(0).tolist(), strict=True) if gap)
    return next((held.name for held in local_shards if held.name in drifted), None)
