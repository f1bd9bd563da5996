"""The process groups: which ranks share a model, and which hold the same shard of it."""

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist


@dataclass(frozen=True)
class _Axis:
    group: dist.ProcessGroup | None
    rank: int
    size: int
    first: int  # The global rank of the group's rank 0.


_ALONE = _Axis(group=None, rank=0, size=1, first=0)
_model: _Axis | None = None
_data: _Axis | None = None


def initialize_model_parallel(size: int, *, timeout: timedelta | None = None) -> None:
    """Make each `size` consecutive ranks a model group, and ranks at the same place in theirs a data group.

    Every rank must call it, after `torch.distributed.init_process_group`.
    """
    global _model, _data
    if model_parallel_is_initialized():
        raise RuntimeError("Model parallelism is already initialized; call destroy_model_parallel() first")
    world = dist.get_world_size() if dist.is_initialized() else 1
    if size < 1 or world % size:
        raise ValueError(f"The model-parallel size {size} does not divide the {world} rank(s) of the job")
    if not dist.is_initialized():
        _model = _data = _ALONE
        return
    rank = dist.get_rank()
    first = rank - rank % size
    model_ranks = [list(range(start, start + size)) for start in range(0, world, size)]
    data_ranks = [list(range(start, world, size)) for start in range(size)]
    _model = _Axis(_own_group(model_ranks, timeout), rank % size, size, first)
    _data = _Axis(_own_group(data_ranks, timeout), rank // size, world // size, rank % size)


def _own_group(groups: list[list[int]], timeout: timedelta | None) -> dist.ProcessGroup:
    group, _ = dist.new_subgroups_by_enumeration(groups, timeout=timeout)
    return group


def model_parallel_is_initialized() -> bool:
    return _model is not None


def destroy_model_parallel() -> None:
    """Release the groups, so that `initialize_model_parallel` may be called again."""
    global _model, _data
    for axis in (_model, _data):
        if axis is not None and axis.group is not None and dist.is_initialized():
            dist.destroy_process_group(axis.group)
    _model = _data = None


def _known(axis: _Axis | None) -> _Axis:
    if axis is not None:
        return axis
    # Guessing a layout for several ranks would train the wrong model without a word.
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError("Call mpu.initialize_model_parallel(size) before using mpu on several ranks")
    return _ALONE


def get_model_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that hold one copy of the model between them. None without torch.distributed."""
    return _known(_model).group


def get_model_parallel_rank() -> int:
    return _known(_model).rank


def get_model_parallel_world_size() -> int:
    return _known(_model).size


def get_model_parallel_src_rank() -> int:
    """The global rank of the first rank in this model group."""
    return _known(_model).first


def get_data_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that hold the same shard and see different data. None without torch.distributed."""
    return _known(_data).group


def get_data_parallel_rank() -> int:
    return _known(_data).rank


def get_data_parallel_world_size() -> int:
    return _known(_data).size
