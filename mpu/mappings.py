"""The ways into and out of a parallel region. Each is one move forward, and another backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpu.collectives import own_share, start_join, start_sum, start_sum_of_share, swap
from mpu.groups import get_context_parallel_group, get_expert_parallel_group, get_model_parallel_world_size

# Set on gathered tensors, so that the sharded loss can refuse them.
GATHERED = "_mpu_gathered"


class _Move(NamedTuple):
    run: Callable[[Tensor], Tensor]
    axis: int = 0
    growth: int = 0  # That axis is multiplied by the model group's size to this power.


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


_MOVES = {
    "keep": _Move(lambda x: x),
    "sum": _Move(lambda x: start_sum(_copy(x))()),  # The caller, or another branch, may still hold the input.
    "share features": _Move(lambda x: own_share(x, -1), -1, -1),
    "join features": _Move(lambda x: start_join(x, -1)(), -1, 1),
    "share tokens": _Move(lambda x: own_share(x, 1), 1, -1),
    "join tokens": _Move(lambda x: start_join(x, 1)(), 1, 1),
    "sum and share tokens": _Move(lambda x: start_sum_of_share(x)(), 1, -1),
    "swap contexts": _Move(lambda x: swap(x, get_context_parallel_group())),
    "swap experts": _Move(lambda x: swap(x, get_expert_parallel_group())),
}


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: str, backward: str) -> Tensor:
        ctx.move = backward
        return _MOVES[forward].run(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _MOVES[ctx.move].run(grad), None, None


# For torch.compile. It gives wrong gradients for the class above in torch 2.11, and cannot look into this.
@torch.library.custom_op("mpu::mapping", mutates_args=())
def _compiled_mapping(x: Tensor, forward: str, backward: str) -> Tensor:
    return _copy(x) if forward == "keep" else _MOVES[forward].run(x)


@_compiled_mapping.register_fake
def _empty_result(x: Tensor, forward: str, backward: str) -> Tensor:
    shape, ranks, (_, axis, growth) = list(x.shape), get_model_parallel_world_size(), _MOVES[forward]
    if growth:
        shape[axis] = shape[axis] * ranks if growth > 0 else shape[axis] // ranks
    return x.new_empty(shape)


_compiled_mapping.register_autograd(
    lambda ctx, grad: (grad if ctx.move == "keep" else _compiled_mapping(grad, ctx.move, "keep"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "move", inputs[2]),
)


def _map(x: Tensor, forward: str, backward: str) -> Tensor:
    return (_compiled_mapping if torch.compiler.is_compiling() else _Mapping.apply)(x, forward, backward)


def _map_in_model_group(x: Tensor, forward: str, backward: str) -> Tensor:
    return x if get_model_parallel_world_size() == 1 else _map(x, forward, backward)


def copy_to_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: the identity. Backward: the sum over the model group."""
    return _map_in_model_group(x, "keep", "sum")


def reduce_from_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: the sum over the model group. Backward: the identity."""
    return _map_in_model_group(x, "sum", "keep")


def scatter_to_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: this rank's part of the last axis. Backward: all parts, joined."""
    return _map_in_model_group(x, "share features", "join features")


def gather_from_model_parallel_region(x: Tensor) -> Tensor:
    """Forward: all ranks' parts, joined along the last axis. Backward: this rank's part."""
    whole = _map_in_model_group(x, "join features", "share features")
    if whole is not x and not torch.compiler.is_compiling():
        vars(whole)[GATHERED] = True
    return whole


def scatter_to_sequence_parallel_region(x: Tensor) -> Tensor:
    """Forward: this model rank's stretch of [batch, seq, ...]. Backward: all stretches, joined."""
    return _map_in_model_group(x, "share tokens", "join tokens")


def reduce_scatter_to_sequence_parallel_region(x: Tensor) -> Tensor:
    """The same for the sum of `x` over the model group."""
    return _map_in_model_group(x, "sum and share tokens", "join tokens")


def gather_from_sequence_parallel_region(x: Tensor, *, sum_gradient: bool = False) -> Tensor:
    """Forward: all model ranks' stretches, joined. Backward: this rank's stretch.

    `sum_gradient` is for a result of which each rank makes another use, as a column layer does.
    """
    return _map_in_model_group(x, "join tokens", "sum and share tokens" if sum_gradient else "share tokens")


def context_all_to_all(parts: Tensor) -> Tensor:
    """Part i of the first axis goes to rank i of the context group, whose part for this rank takes its place."""
    return parts if get_context_parallel_group() is None else _map(parts, "swap contexts", "swap contexts")


def expert_all_to_all(parts: Tensor) -> Tensor:
    """The same in the expert group."""
    return parts if get_expert_parallel_group() is None else _map(parts, "swap experts", "swap experts")
