"""The process groups of tensor, data, context, expert and pipeline parallelism.

Ranks are numbered with the tensor axis running fastest, then the data axis, and then the pipeline. The context,
expert, FSDP shard and FSDP replica groups are subgroups of a data-parallel group.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class _Axis:
    group: dist.ProcessGroup | None
    rank: int
    size: int
    first: int  # The global rank of the group's rank 0.
    timeout: timedelta | None = None


_ALONE = _Axis(group=None, rank=0, size=1, first=0)
_axes: dict[str, _Axis] = {}
_abandoned: list[tuple[dist.ProcessGroup | None, dist.ProcessGroup]] = []  # Each with its default group.


def initialize_model_parallel(
    size: int,
    *,
    pipeline_size: int = 1,
    context_size: int = 1,
    expert_size: int = 1,
    shard_size: int | None = None,
    timeout: timedelta | None = None,
) -> None:
    """Create the process groups. Every rank must call it, after `init_process_group`.

    The ranks are first divided into `pipeline_size` stages. Within a stage, each `size` consecutive ranks form a
    tensor-parallel group, and the ranks with the same tensor rank form a data-parallel group. Consecutive ranks of a
    data-parallel group form groups of `context_size`, of `expert_size` and of `shard_size`, which by default is all
    of them.
    """
    if model_parallel_is_initialized():
        raise RuntimeError("Model parallelism is already initialized; call destroy_model_parallel() first")
    _release_abandoned()
    world = dist.get_world_size() if dist.is_initialized() else 1
    if size < 1 or world % size:
        raise ValueError(f"The model-parallel size {size} does not divide the {world} rank(s) of the job")
    if pipeline_size < 1 or world // size % pipeline_size:
        raise ValueError(
            f"The pipeline size {pipeline_size} does not divide the {world // size} model group(s)"
        )
    data = world // size // pipeline_size
    shard_size = data if shard_size is None else shard_size
    for name, part in {"shard": shard_size, "context": context_size, "expert": expert_size}.items():
        if part < 1 or data % part:
            raise ValueError(f"The {name} size {part} does not divide the {data} data-parallel rank(s)")
    _axes.update(model=_make_axis(size, 1, timeout), data=_make_axis(data, size, timeout))
    made = {(data, size): _axes["data"]}
    further = {
        "pipeline": (pipeline_size, data * size),
        "context": (context_size, size),
        "expert": (expert_size, size),
        "expert replica": (data // expert_size, expert_size * size),
        "shard": (shard_size, size),
        "expert shard": (1 if shard_size % expert_size else shard_size // expert_size, expert_size * size),
        "replica": (data // shard_size, shard_size * size),
    }
    for name, (count, stride) in further.items():
        wanted = count > 1 or name == "shard"  # FSDP needs a group even for one rank.
        if wanted and (count, stride) not in made:
            made[count, stride] = _make_axis(count, stride, timeout)
        _axes[name] = made[count, stride] if wanted else _ALONE


def _make_axis(size: int, stride: int, timeout: timedelta | None, places: Sequence[int] = ()) -> _Axis:
    """Create groups of `size` ranks that lie `stride` apart. With `places`, each keeps only those members."""
    if not dist.is_initialized():
        return _ALONE
    places = list(places or range(size))
    firsts = [rank for rank in range(dist.get_world_size()) if rank // stride % size == 0]
    members = [[first + place * stride for place in places] for first in firsts]
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=timeout)
    place = dist.get_rank() // stride % size
    if place not in places:
        return _ALONE
    return _Axis(
        group, places.index(place), len(places), dist.get_rank() - (place - places[0]) * stride, timeout
    )


def model_parallel_is_initialized() -> bool:
    """Whether `initialize_model_parallel` has created the process groups."""
    return bool(_axes)


def warm_up_groups(device: torch.device) -> None:
    """Run one small collective on each group. Every rank must call it.

    NCCL connects a group, and takes GPU memory for it, at its first collective. For some groups that would be the
    first validation or save, where a failure costs the steps before it.
    """
    default = [dist.group.WORLD] if dist.is_initialized() else []
    for group in [*default, *_groups()]:
        if dist.get_world_size(group) > 1:
            dist.all_reduce(torch.zeros(1, device=device), group=group)


def _groups() -> list[dist.ProcessGroup]:
    """The groups in the order of their creation, which is the same on all ranks."""
    return [axis.group for axis in dict.fromkeys(_axes.values()) if axis.group is not None]


def destroy_model_parallel(*, wait: bool = True) -> None:
    """Release the groups, so that `initialize_model_parallel` may be called again.

    Releasing an NCCL group waits for its other ranks. After an error that they may not know of, pass
    `wait=False`: the groups are then released by the next `initialize_model_parallel`, if there is one.
    """
    _abandoned.extend((dist.group.WORLD, group) for group in _groups())
    _axes.clear()
    if wait:
        _release_abandoned()


def _release_abandoned() -> None:
    for default_group, group in _abandoned:
        # Otherwise the group was destroyed along with its default group.
        if dist.is_initialized() and default_group is dist.group.WORLD:
            dist.destroy_process_group(group)
    _abandoned.clear()


@contextmanager
def unsharded() -> Iterator[None]:
    """Inside this context, layers are built and run as if this rank were the only process."""
    groups = dict(_axes)
    _axes.clear()
    _axes["model"] = _ALONE
    try:
        yield
    finally:
        _axes.clear()
        _axes.update(groups)


def _known(name: str) -> _Axis:
    # Guessing a layout for several ranks would train the wrong model without a word.
    if not _axes and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError("Call mpu.initialize_model_parallel(size) before using mpu on several ranks")
    return _axes.get(name, _ALONE)


def get_model_parallel_group() -> dist.ProcessGroup | None:
    """The tensor-parallel group, whose ranks shard each layer. It is None without torch.distributed."""
    return _known("model").group


def get_model_parallel_rank() -> int:
    """This rank's index in its tensor-parallel group."""
    return _known("model").rank


def get_model_parallel_world_size() -> int:
    """The tensor-parallel size."""
    return _known("model").size


def get_model_parallel_src_rank() -> int:
    """The global rank of the first rank in this tensor-parallel group."""
    return _known("model").first


def get_data_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that hold the same model shard and read different data. It is None without torch.distributed."""
    return _known("data").group


def get_data_parallel_rank() -> int:
    """This rank's index in its data-parallel group."""
    return _known("data").rank


def get_data_parallel_world_size() -> int:
    """The size of the data-parallel group, which includes the context-parallel ranks."""
    return _known("data").size


def get_shard_group() -> dist.ProcessGroup | None:
    """The data-parallel ranks over which FSDP shards one copy of the parameters."""
    return _known("shard").group


def get_replica_group() -> dist.ProcessGroup | None:
    """Under hybrid FSDP, the ranks that hold the same FSDP shard. It is None if there is one shard group."""
    return _known("replica").group


def get_context_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that each take a shard of the same sequences. It is None without context parallelism."""
    return _known("context").group


def get_context_parallel_rank() -> int:
    """This rank's index in its context-parallel group."""
    return _known("context").rank


def get_context_parallel_world_size() -> int:
    """The context-parallel size."""
    return _known("context").size


def get_context_parallel_subgroups(
    all_gather_size: int,
) -> tuple[dist.ProcessGroup | None, dist.ProcessGroup | None]:
    """Split the context group into groups for the all-to-all and groups of `all_gather_size` for the all-gather.

    Returns this rank's two, each of which is None if it has one rank. The all-to-all's ranks are consecutive. The
    first call with a size creates the groups, so every rank must make it.
    """
    whole, stride = _known("context"), _known("model").size
    if all_gather_size == 1:
        return whole.group, None
    if all_gather_size == whole.size:
        return None, whole.group
    names = (f"context all-to-all {all_gather_size}", f"context all-gather {all_gather_size}")
    if names[0] not in _axes:
        inner = whole.size // all_gather_size
        _axes[names[0]] = _make_axis(inner, stride, whole.timeout)
        _axes[names[1]] = _make_axis(all_gather_size, inner * stride, whole.timeout)
    return _axes[names[0]].group, _axes[names[1]].group


def get_expert_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that divide the experts among them. It is None without expert parallelism."""
    return _known("expert").group


def get_expert_parallel_rank() -> int:
    """This rank's index in its expert-parallel group."""
    return _known("expert").rank


def get_expert_parallel_world_size() -> int:
    """The expert-parallel size."""
    return _known("expert").size


def get_expert_replica_group() -> dist.ProcessGroup | None:
    """The data-parallel ranks that hold the same experts. It is None if no other rank does."""
    return _known("expert replica").group


def get_expert_shard_group() -> dist.ProcessGroup | None:
    """The ranks of this FSDP shard group that hold the same experts. It is None if there are no others."""
    return _known("expert shard").group


def get_pipeline_parallel_group(among: Sequence[int] | None = None) -> dist.ProcessGroup | None:
    """The ranks that run the stages of one pipeline. It is None without pipeline parallelism.

    `among` selects a subgroup by pipeline rank, and the ranks outside it get None. The first call with those ranks
    creates their group, so every rank must make it.
    """
    whole = _known("pipeline")
    if among is None or len(among) == whole.size > 1:
        return whole.group
    if (name := f"pipeline {sorted(among)}") not in _axes and len(among) > 1:
        _axes[name] = _make_axis(
            whole.size, dist.get_world_size() // whole.size, whole.timeout, sorted(among)
        )
    return _known(name).group


def get_pipeline_parallel_rank() -> int:
    """This rank's index in its pipeline-parallel group."""
    return _known("pipeline").rank


def get_pipeline_parallel_world_size() -> int:
    """The pipeline-parallel size."""
    return _known("pipeline").size
