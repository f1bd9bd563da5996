"""Mapping a rank's weights and optimizer state to boxes of unsharded, named tensors."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.contracts import LocalShard, Shard

Block = tuple[tuple[int, ...], tuple[int, ...]]  # A corner and an extent.


def replica_group(placement: mpu.Placement) -> dist.ProcessGroup | None:
    """The data-parallel ranks that train this same parameter."""
    return mpu.get_expert_replica_group() if placement.expert else mpu.get_data_parallel_group()


def describe_shard(
    name: str,
    tensor: Tensor,
    placement: mpu.Placement,
    replicas: dist.ProcessGroup | None = None,
    corner: Sequence[int] | None = None,
    sharded_over: dist.ProcessGroup | None = None,
    *,
    reduced: bool = True,
) -> LocalShard:
    """Describe `tensor`, which is this tensor rank's parameter or, with `corner`, a block that starts there.

    `reduced` says that the backend sums its gradient over the `replicas`. The tensor gets the attributes that
    `mpu.grad_norm` reads.
    """
    boxes = tuple(box if corner is None else box.within(corner, tensor.shape) for box in placement.boxes)
    norm_group = sharded_over
    if placement.expert:  # The expert group has the other experts, and the replicas of each may shard it.
        norm_group = mpu.get_expert_parallel_group() if sharded_over is None else mpu.get_shard_group()
    layers, stages = mpu.get_model_parallel_group(), mpu.get_pipeline_parallel_group(placement.pipeline_ranks)
    copied_over = _in_use(stages, replicas, None if placement.split else layers)
    summed_over = _in_use(layers if placement.partial else None, None if reduced else replicas, stages)
    vars(tensor).update(
        model_parallel=placement.split,
        sharded_over=norm_group,
        pipeline_copies=len(placement.pipeline_ranks) or 1,
    )
    groups = _in_use(layers if placement.split else None, sharded_over)
    return LocalShard(
        name, tensor, boxes, placement.split, groups, *_place(copied_over), copied_over, summed_over
    )


def _in_use(*groups: dist.ProcessGroup | None) -> tuple[dist.ProcessGroup, ...]:
    return tuple(group for group in groups if group is not None and group.size() > 1)


def _place(groups: Sequence[dist.ProcessGroup]) -> tuple[int, int]:
    """This rank's index among all ranks that the groups span together, and the number of those ranks."""
    number, count = 0, 1
    for group in groups:
        number, count = number * group.size() + group.rank(), count * group.size()
    return number, count


def blocks_of_run(shape: Sequence[int], start: int, stop: int) -> Iterator[Block]:
    """Cut the elements from `start` to `stop` of a flattened tensor into rectangular blocks, in order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not shape and start < stop:
        yield (), ()
    while shape and start < stop:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * strides[axis]


@dataclass(frozen=True)
class Stored:
    """A local shard and the optimizer's tensor `owner` that stores it: all of `owner`, or a flat slice from `start`."""

    local_shard: LocalShard
    owner: Tensor
    group: dict[str, Any]
    start: int | None = None

    def view(self, values: Tensor) -> Tensor:
        """The local shard's part of `values`, which has the layout of `owner`."""
        like = self.local_shard.tensor
        if self.start is None:
            return values
        return values[self.start : self.start + like.numel()].view(like.shape)


class NamedState:
    """The weights and optimizer state by name. A rank has an entry for each parameter, even if its shard is empty."""

    def __init__(self, optimizer: torch.optim.Optimizer, entries: Sequence[Stored]) -> None:
        self.optimizer = optimizer
        self.local_shards = [entry.local_shard for entry in entries]
        self._entries = entries
        self._counters: dict[tuple[int, str], tuple[dict[str, Any], Tensor]] = {}

    def shards(self) -> dict[str, list[Shard]]:
        self._counters = {}
        weights: list[Shard] = []
        moments: list[Shard] = []
        common: dict[str, Shard] = {}
        for entry in self._entries:
            local_shard = entry.local_shard
            weights += local_shard.shards(local_shard.tensor)
            for kind, value in self._state_of(entry).items():
                if _is_like(value, entry.owner):
                    moments += local_shard.shards(entry.view(value), f".{kind}")
                    continue
                # The same on all its ranks: one for each box, a scalar, or what no box describes.
                if isinstance(value, list):
                    values = value
                else:  # A scalar, such as the step count, is stored once for each box.
                    values = [value] if value.dim() else [value] * len(local_shard.boxes)
                place = _place(local_shard.copied_over + local_shard.groups)
                for box, own in zip(local_shard.boxes, values, strict=False):
                    name = f"{box.name}.{kind}"
                    common[name] = Shard(mpu.Box.whole(name, own.shape), own, *place)
        return {"model": weights, "optimizer": [*moments, *common.values()]}

    def _state_of(self, entry: Stored) -> dict[str, Any]:
        """The optimizer's state for one entry, with numbers as tensors. The step count may be kept in the group."""
        state = self.optimizer.state.get(entry.owner, {})
        found = {kind: value for kind, value in state.items() if value is not None}
        for keeper, kinds in ((entry.group, ["step"]), (state, list(state))):
            for kind in kinds:
                if isinstance(keeper.get(kind), int | float):
                    dtype = torch.float32 if kind == "step" else torch.float64
                    number = (keeper, torch.tensor(keeper[kind], dtype=dtype, device="cpu"))
                    found[kind] = self._counters.setdefault((id(keeper), kind), number)[1]
        return found

    def adopt(self) -> None:
        for (_, kind), (keeper, number) in self._counters.items():
            keeper[kind] = type(keeper[kind])(number)

    def make_missing(self, saved: Collection[str]) -> None:
        """Allocate the missing state of each tensor in `saved`, by a step with zero gradient and learning rate."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        for entry in self._entries:
            wanted = entry.group and entry.local_shard.boxes[0].name in saved
            if wanted and not optimizer.state.get(owner := entry.owner):
                optimizer.param_groups = [{**entry.group, "params": [owner], "lr": 0.0}]
                grad, owner.grad = owner.grad, torch.zeros_like(owner)
                optimizer.step()
                optimizer.param_groups, owner.grad = groups, grad


def _is_like(value: Any, owner: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (owner.shape, owner.dtype)
