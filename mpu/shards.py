"""The map from a rank's local shards to boxes of the unsharded, named tensors that one process would hold.

Initialization, saving and loading all go through it, which is why none of them knows the layout.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

InitMethod = Callable[[Tensor], Any]

_FACTS = "_mpu_placements"


@dataclass(frozen=True)
class Box:
    """A rectangular block of the unsharded tensor `name`, whose full shape is `shape`.

    The block has the extent `size`. It lies at `offset` in the unsharded tensor, and at `local_offset` in the rank's
    local shard.
    """

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    local_offset: tuple[int, ...]

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> Self:
        """The box that covers all of a tensor."""
        origin = (0,) * len(shape)
        return cls(name, tuple(shape), origin, tuple(shape), origin)

    def within(self, corner: Sequence[int], extent: Sequence[int]) -> Self:
        """The part of this box, perhaps empty, that is left if a rank keeps only one block of its local shard."""
        offset, size, local_offset = [], [], []
        for axis, (first, length) in enumerate(zip(corner, extent, strict=True)):
            before = min(max(0, first - self.local_offset[axis]), self.size[axis])
            start = self.local_offset[axis] + before
            offset.append(self.offset[axis] + before)
            size.append(max(0, min(self.size[axis] - before, first + length - start)))
            local_offset.append(min(max(0, start - first), length))
        return replace(self, offset=tuple(offset), size=tuple(size), local_offset=tuple(local_offset))

    def of_local(self, local: Tensor) -> Tensor:
        """The view of the local shard that this box covers."""
        return _block(local, self.local_offset, self.size)

    def of_whole(self, whole: Tensor) -> Tensor:
        """The view of the unsharded tensor that this box covers."""
        return _block(whole, self.offset, self.size)


def _block(tensor: Tensor, offset: Sequence[int], size: Sequence[int]) -> Tensor:
    if tensor.shape == size and not any(offset):  # Most boxes are whole, and slicing takes microseconds.
        return tensor
    return tensor[tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))]


@dataclass(frozen=True)
class Placement:
    """Where the elements of a local parameter belong. Elements that no box covers are padding.

    split: it is sharded over the tensor ranks. Otherwise it is replicated.
    partial: it is replicated, but the tensor ranks must sum its gradient, as under sequence parallelism.
    expert: it holds experts, and the other expert-parallel ranks hold different ones.
    pipeline_ranks: the pipeline ranks that hold it, if there are several. They must sum its gradient.
    """

    boxes: tuple[Box, ...]
    split: bool
    partial: bool = False
    expert: bool = False
    pipeline_ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Span:
    """`size` consecutive slices along the sharded axis, from `start` of an unsharded tensor that has `total`."""

    total: int
    start: int
    size: int
    part: str | None = None  # In a fused layer, the name of the layer that these slices stand for.


class ShardedModule(nn.Module):
    """A layer whose parameters are sharded over the tensor-parallel group.

    The sharding is recorded here by parameter name, because torch drops a parameter's attributes when it moves a
    module off the meta device, copies it or shards it again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._splits: dict[str, tuple[int, Sequence[Span]]] = {}

    def _add_shard(self, name: str, shape: Sequence[int], axis: int, spans: Sequence[Span]) -> None:
        self.register_parameter(name, nn.Parameter(torch.zeros(*shape)))
        self._splits[name] = (axis, spans)
        self._mark_shards()

    @torch.no_grad()
    def _initialize_weight(self, init_method: InitMethod) -> Tensor | None:
        """Draw the unsharded weight and keep this rank's shard, so that equally seeded ranks agree with one process."""
        weight = self.get_parameter("weight")
        if weight.is_meta:
            return None
        boxes = self._boxes("", "weight")
        wholes = {box.name: weight.new_empty(box.shape) for box in boxes}
        for whole in wholes.values():
            init_method(whole)
        for box in boxes:
            box.of_local(weight).copy_(box.of_whole(wholes[box.name]))
        return torch.cat(list(wholes.values())) if len(wholes) > 1 else wholes[boxes[0].name]

    def _boxes(self, path: str, name: str) -> tuple[Box, ...]:
        axis, spans = self._splits[name]
        shape = tuple(getattr(self, name).shape)
        origin = (0,) * len(shape)

        def along(base: tuple[int, ...], value: int) -> tuple[int, ...]:
            return (*base[:axis], value, *base[axis + 1 :])

        boxes, local_start = [], 0
        for span in spans:
            owner = path if span.part is None else _join(path.rpartition(".")[0], span.part)
            boxes.append(
                Box(
                    name=_join(owner, name),
                    shape=along(shape, span.total),
                    offset=along(origin, span.start),
                    size=along(shape, span.size),
                    local_offset=along(origin, local_start),
                )
            )
            local_start += span.size
        return tuple(boxes)

    def _mark_shards(self) -> None:
        for name in self._splits:
            _mark(getattr(self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self).get("_splits", ()):  # As FSDP does, with new parameters.
            _mark(value)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._mark_shards()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._mark_shards()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_shards()


def _mark(shard: Tensor | None) -> None:
    if shard is not None:  # `clip_grad_norm` reads the first attribute, and DeepSpeed the second.
        vars(shard).update(model_parallel=True, tensor_model_parallel=True)


def set_placement(module: nn.Module, name: str, **facts: Any) -> None:
    """Set fields of the `Placement` that `shard_map` gives for the parameter `name`, such as `partial=True`."""
    path, _, leaf = name.rpartition(".")
    vars(module.get_submodule(path)).setdefault(_FACTS, {}).setdefault(leaf, {}).update(facts)


def shard_map(module: nn.Module) -> dict[str, Placement]:
    """Return the `Placement` of each parameter, by its name in `module.named_parameters()`."""
    split_boxes: dict[int, tuple[Box, ...]] = {}
    facts: dict[int, dict[str, Any]] = defaultdict(dict)
    for path, layer in module.named_modules():
        for name, parameter in layer.named_parameters(recurse=False):
            facts[id(parameter)].update(vars(layer).get(_FACTS, {}).get(name, {}))
            if isinstance(layer, ShardedModule) and name in layer._splits:
                split_boxes.setdefault(id(parameter), layer._boxes(path, name))
    placements = {}
    for name, parameter in module.named_parameters():
        if id(parameter) in split_boxes:
            placements[name] = Placement(split_boxes[id(parameter)], True, **facts[id(parameter)])
        elif getattr(parameter, "model_parallel", False):
            raise ValueError(
                f"{name} is marked model_parallel, but belongs to no mpu layer that tells its split"
            )
        else:
            placements[name] = Placement((Box.whole(name, parameter.shape),), False, **facts[id(parameter)])
    return placements


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
