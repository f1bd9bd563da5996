"""Keeping the copies of a parameter equal on all ranks that hold one, and noticing when they are not."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.contracts import Holding


def share_replicated_gradients(holdings: Sequence[Holding]) -> None:
    """Average, over the tensor group, the gradients that its ranks each computed in full.

    They are equal in theory. On GPUs, ranks may pick different kernels, and the copies would drift apart.
    """
    size = mpu.get_model_parallel_world_size()
    grads = [held.tensor.grad for held in holdings if held.tensor.grad is not None and not held.split]
    if size == 1 or not grads:
        return
    flat = torch.cat([grad.reshape(-1) for grad in grads]).div_(size)
    dist.all_reduce(flat, group=mpu.get_model_parallel_group())
    parts = flat.split([grad.numel() for grad in grads])
    torch._foreach_copy_(grads, [part.view_as(grad) for part, grad in zip(parts, grads, strict=True)])


def share_gradients_on_arrival(holdings: Sequence[Holding]) -> None:
    """The same for every backward pass from now on, where an engine takes each gradient as it is made."""
    size = mpu.get_model_parallel_world_size()

    def average(grad: Tensor) -> Tensor:
        return mpu.reduce_from_model_parallel_region(grad.float()).div_(size).to(grad.dtype)

    for held in holdings:
        if size > 1 and not held.split:
            held.tensor.register_hook(average)


def find_drift(holdings: Sequence[Holding], replicas: dist.ProcessGroup | None) -> str | None:
    """The first fp32 parameter whose copies differ in any bit, the same name on every rank."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    checksums = dict.fromkeys((held.name for held in holdings), 0)
    for held in holdings:
        checksums[held.name] += int(held.tensor.detach().view(torch.int32).sum(dtype=torch.int32))
    split = {held.name: held.split for held in holdings}
    sums = torch.tensor(list(checksums.values()), device=holdings[0].tensor.device)
    differs = _varies(sums, mpu.get_model_parallel_group()) & (sums.new_tensor(list(split.values())) == 0)
    anywhere = (differs if replicas is None else differs | _varies(sums, replicas)).int()
    dist.all_reduce(anywhere)
    return next((name for name, count in zip(checksums, anywhere.tolist(), strict=True) if count), None)


def _varies(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=group)
    return extremes[0] != -extremes[1]
