"""Keeping the copies of a parameter equal on all ranks that hold one, and noticing when they are not."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

import mpu


def _is_split(parameter: Tensor) -> bool:
    return getattr(parameter, "model_parallel", False)


def share_replicated_gradients(parameters: Mapping[str, Tensor]) -> None:
    """Average, over the tensor group, the gradients that its ranks each computed in full.

    They are equal in theory. On GPUs, ranks may pick different kernels, and the copies would drift apart.
    """
    size = mpu.get_model_parallel_world_size()
    grads = [p.grad for p in parameters.values() if p.grad is not None and not _is_split(p)]
    if size == 1 or not grads:
        return
    flat = torch.cat([grad.reshape(-1) for grad in grads]).div_(size)
    dist.all_reduce(flat, group=mpu.get_model_parallel_group())
    parts = flat.split([grad.numel() for grad in grads])
    torch._foreach_copy_(grads, [part.view_as(grad) for part, grad in zip(parts, grads, strict=True)])


def find_drift(parameters: Mapping[str, Tensor]) -> str | None:
    """The first fp32 parameter whose copies differ in any bit, the same name on every rank."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    sums = torch.stack(
        [p.detach().view(torch.int32).sum(dtype=torch.int32) for p in parameters.values()]
    ).long()
    replicated = torch.tensor([not _is_split(p) for p in parameters.values()], device=sums.device)
    differs = (
        _varies(sums, mpu.get_data_parallel_group())
        | _varies(sums, mpu.get_model_parallel_group()) & replicated
    )
    anywhere = differs.int()
    dist.all_reduce(anywhere)
    return next((name for name, count in zip(parameters, anywhere.tolist(), strict=True) if count), None)


def _varies(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=group)
    return extremes[0] != -extremes[1]
