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
_axes: dict[str, _Axis] = {}


def initialize_model_parallel(
    size: int, *, shard_size: int | None = None, timeout: timedelta | None = None
) -> None:
    """Make each `size` consecutive ranks a model group, and ranks at the same place in theirs a data group.

    Each `shard_size` consecutive ranks of a data group, by default all, are a shard group, and ranks at the
    same place in theirs a replica group. Every rank must call it, after `init_process_group`.
    """
    if model_parallel_is_initialized():
        raise RuntimeError("Model parallelism is already initialized; call destroy_model_parallel() first")
    world = dist.get_world_size() if dist.is_initialized() else 1
    if size < 1 or world % size:
        raise ValueError(f"The model-parallel size {size} does not divide the {world} rank(s) of the job")
    data = world // size
    shard_size = data if shard_size is None else shard_size
    if shard_size < 1 or data % shard_size:
        raise ValueError(f"The shard size {shard_size} does not divide the {data} data-parallel rank(s)")
    _axes.update(model=_make_axis(size, 1, timeout), data=_make_axis(data, size, timeout))
    if shard_size == data:
        _axes.update(shard=_axes["data"], replica=_ALONE)
    else:
        _axes["shard"] = _make_axis(shard_size, size, timeout)
        _axes["replica"] = _make_axis(data // shard_size, shard_size * size, timeout)


def _make_axis(size: int, stride: int, timeout: timedelta | None) -> _Axis:
    """Groups of `size` ranks that lie `stride` apart."""
    if not dist.is_initialized():
        return _ALONE
    firsts = [rank for rank in range(dist.get_world_size()) if rank // stride % size == 0]
    members = [list(range(first, first + size * stride, stride)) for first in firsts]
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=timeout)
    place = dist.get_rank() // stride % size
    return _Axis(group, place, size, dist.get_rank() - place * stride)


def model_parallel_is_initialized() -> bool:
    return bool(_axes)


def destroy_model_parallel() -> None:
    """Release the groups, so that `initialize_model_parallel` may be called again."""
    for axis in dict.fromkeys(_axes.values()):
        if axis.group is not None and dist.is_initialized():
            dist.destroy_process_group(axis.group)
    _axes.clear()


def _known(name: str) -> _Axis:
    # Guessing a layout for several ranks would train the wrong model without a word.
    if not _axes and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError("Call mpu.initialize_model_parallel(size) before using mpu on several ranks")
    return _axes.get(name, _ALONE)


def get_model_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that hold one copy of the model between them. None without torch.distributed."""
    return _known("model").group


def get_model_parallel_rank() -> int:
    return _known("model").rank


def get_model_parallel_world_size() -> int:
    return _known("model").size


def get_model_parallel_src_rank() -> int:
    """The global rank of the first rank in this model group."""
    return _known("model").first


def get_data_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that hold the same shard and see different data. None without torch.distributed."""
    return _known("data").group


def get_data_parallel_rank() -> int:
    return _known("data").rank


def get_data_parallel_world_size() -> int:
    return _known("data").size


def get_shard_group() -> dist.ProcessGroup | None:
    """The data-parallel ranks over which FSDP spreads one copy of this rank's parameters."""
    return _known("shard").group


def get_replica_group() -> dist.ProcessGroup | None:
    """The ranks of other shard groups that hold what this one does. None if there is one shard group."""
    return _known("replica").group
