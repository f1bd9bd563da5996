"""The global gradient norm of a model in which some parameters are sharded and others replicated."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpu.groups import get_model_parallel_group, get_model_parallel_world_size, get_pipeline_parallel_group
from mpu.tensors import sum_dtype

_SUMS_WELL = 2**16


def grad_norm(parameters: Tensor | Iterable[Tensor], norm_type: float = 2) -> Tensor:
    """Return the norm of the whole model's gradient, which is the same on every rank, without waiting for the device.

    A parameter whose attribute `model_parallel` is true is a tensor-parallel shard. Any other is replicated, and
    counts once. Either kind may also be sharded by FSDP, or over the process group in its attribute `sharded_over`.
    The attribute `pipeline_copies` says how many pipeline ranks hold a tied parameter.
    """
    parameters = _listed(parameters)
    order, ranks = float(norm_type), get_model_parallel_world_size()
    if order <= 0:
        raise ValueError(f"norm_type is {norm_type}; it must be above 0")
    operation = dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM
    kinds: dict[tuple[int, Any], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            copies = 1 if getattr(parameter, "model_parallel", False) else ranks
            copies *= getattr(parameter, "pipeline_copies", 1)
            kinds[copies, _shard_group(parameter)].append(_local(parameter.grad))
    total = torch.zeros((), dtype=torch.float64, device=parameters[0].device if parameters else "cpu")
    for (copies, group), grads in kinds.items():
        nonempty = [grad for grad in grads if grad.numel()] or [total.new_zeros(1)]
        norms = _partial_norms(nonempty, order).double()
        # Every copy adds its share, so that a NaN in any one of them shows.
        part = norms.max() if order == math.inf else norms.pow(order).sum() / copies
        if group is not None:
            dist.all_reduce(part, operation, group=group)
        total = torch.maximum(total, part) if order == math.inf else total + part
    if ranks > 1:
        dist.all_reduce(total, operation, group=get_model_parallel_group())
    if (pipeline := get_pipeline_parallel_group()) is not None:
        dist.all_reduce(total, operation, group=pipeline)
    return (total if order == math.inf else total.pow(1 / order)).float()


def _local(grad: Any) -> Tensor:
    return grad.to_local() if hasattr(grad, "to_local") else grad


def _shard_group(parameter: Any) -> dist.ProcessGroup | None:
    if hasattr(parameter, "device_mesh"):  # FSDP shards along the last axis of its mesh.
        return parameter.device_mesh.get_group(parameter.device_mesh.ndim - 1)
    return getattr(parameter, "sharded_over", None)


def _partial_norms(grads: list[Tensor], order: float) -> Tensor:
    if grads[0].device.type != "cpu":
        return torch.stack(torch._foreach_norm(grads, order, dtype=sum_dtype(grads[0])))
    # By rows: over ten million fp32 elements the CPU kernel is off by 5e-4, by an amount that varies with the split.
    small = [grad for grad in grads if grad.numel() <= _SUMS_WELL]
    dtype = torch.float64 if any(grad.dtype == torch.float64 for grad in small) else torch.float32
    rows = [
        grad.flatten(1) if grad.dim() > 1 else grad.reshape(1, -1)
        for grad in grads
        if grad.numel() > _SUMS_WELL
    ]
    norms = [torch.linalg.vector_norm(row, order, dim=1, dtype=sum_dtype(row)) for row in rows]
    if small:
        norms.append(torch.stack(torch._foreach_norm(small, order, dtype=dtype)))
    return torch.cat(norms)


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
    """Scale the gradients by min(1, max_norm / (norm + 1e-6)), and return their global norm before clipping."""
    parameters = _listed(parameters)
    norm = grad_norm(parameters, norm_type)
    if grads := [_local(p.grad) for p in parameters if p.grad is not None]:
        torch._foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
