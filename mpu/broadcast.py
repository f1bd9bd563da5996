"""Broadcasting a batch from the rank that read it to the rest of its tensor-parallel group."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mpu.groups import (
    get_model_parallel_group,
    get_model_parallel_rank,
    get_model_parallel_src_rank,
    get_model_parallel_world_size,
)

_MAX_AXES = 8
# Sent in place of a tensor's number of axes, so that every rank raises and none is left waiting.
_MISSING, _WRONG_TYPE, _TOO_MANY_AXES = -1, -2, -3


def broadcast_data(
    keys: Sequence[str],
    data: Mapping[str, Tensor] | None,
    datatype: torch.dtype,
    *,
    device: torch.device | str | None = None,
) -> dict[str, Tensor]:
    """Broadcast `data[key]` for each key from tensor rank 0 to its group. The other ranks' `data` is ignored.

    The tensors arrive on `device`, which by default is the current GPU, or the CPU if there is none.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    source = (data or {}) if get_model_parallel_rank() == 0 else None
    shapes = _share_shapes(keys, source, datatype, device)
    sizes = [math.prod(shape) for shape in shapes]
    if source is None:
        flat = torch.empty(sum(sizes), dtype=datatype, device=device)
    else:
        flat = torch.cat([source[key].reshape(-1) for key in keys])
        if device.type == "cuda" and not flat.is_cuda:
            flat = flat.pin_memory()
        flat = flat.to(device, non_blocking=device.type == "cuda")
    _broadcast(flat)
    return {key: part.view(shape) for key, part, shape in zip(keys, flat.split(sizes), shapes, strict=True)}


def _share_shapes(
    keys: Sequence[str], source: Mapping[str, Tensor] | None, datatype: torch.dtype, device: torch.device
) -> list[list[int]]:
    rows = [[0] if source is None else _describe(source.get(key), datatype) for key in keys]
    if get_model_parallel_world_size() > 1:
        # Between hosts where the group allows it: reading a GPU's copy would wait for all its work.
        on_host = "cpu" in dist.get_backend_config(get_model_parallel_group())
        padded = [row + [0] * (1 + _MAX_AXES - len(row)) for row in rows]
        rows = _broadcast(torch.tensor(padded, device="cpu" if on_host else device)).tolist()
    problems = {
        _MISSING: "is missing",
        _WRONG_TYPE: f"is not of type {datatype}",
        _TOO_MANY_AXES: f"has more than {_MAX_AXES} axes",
    }
    for key, row in zip(keys, rows, strict=True):
        if row[0] in problems:
            raise ValueError(f"broadcast_data: {key!r} {problems[row[0]]} on model rank 0")
    return [row[1 : 1 + row[0]] for row in rows]


def _describe(tensor: Tensor | None, datatype: torch.dtype) -> list[int]:
    if tensor is None:
        return [_MISSING]
    if tensor.dtype != datatype:
        return [_WRONG_TYPE]
    return [tensor.dim(), *tensor.shape] if tensor.dim() <= _MAX_AXES else [_TOO_MANY_AXES]


def _broadcast(tensor: Tensor) -> Tensor:
    if get_model_parallel_world_size() > 1:
        dist.broadcast(tensor, get_model_parallel_src_rank(), group=get_model_parallel_group())
    return tensor
