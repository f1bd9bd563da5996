"""Differentiable collectives. Each is one collective in the forward pass, and its adjoint in the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpu.collectives import (
    Pending,
    all_to_all,
    local_shard_of,
    stack_ranks,
    start_all_reduce,
    start_concatenation,
    start_row_exchange,
    start_sequence_reduce_scatter,
)
from mpu.groups import (
    get_context_parallel_group,
    get_context_parallel_subgroups,
    get_context_parallel_world_size,
    get_expert_parallel_group,
    get_model_parallel_world_size,
)

# Set on gathered tensors, so that the sharded loss can refuse them.
GATHERED = "_mpu_gathered"


class _Collective(NamedTuple):
    run: Callable[[Tensor], Tensor]
    axis: int = 0
    growth: int = 0  # That axis is multiplied by the model group's size to this power.


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _context_all_to_all(parts: Tensor) -> Tensor:
    group, _ = get_context_parallel_subgroups(get_context_parallel_world_size() // len(parts))
    return all_to_all(parts, group)


_COLLECTIVES = {
    "identity": _Collective(lambda x: x),
    "all-reduce": _Collective(
        lambda x: start_all_reduce(_copy(x))()
    ),  # The caller, or another branch, may still hold the input.
    "maximum": _Collective(lambda x: stack_ranks(x).amax(0)),
    "shard features": _Collective(lambda x: local_shard_of(x, -1), -1, -1),
    "all-gather features": _Collective(lambda x: start_concatenation(x, -1)(), -1, 1),
    "shard tokens": _Collective(lambda x: local_shard_of(x, 1), 1, -1),
    "all-gather tokens": _Collective(lambda x: start_concatenation(x, 1)(), 1, 1),
    "reduce-scatter tokens": _Collective(lambda x: start_sequence_reduce_scatter(x)(), 1, -1),
    "context all-to-all": _Collective(_context_all_to_all),
    "expert all-to-all": _Collective(lambda x: all_to_all(x, get_expert_parallel_group())),
}


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: str, backward: str) -> Tensor:
        ctx.backward_name = backward
        return _COLLECTIVES[forward].run(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _COLLECTIVES[ctx.backward_name].run(grad), None, None


# For torch.compile. It gives wrong gradients for the class above in torch 2.11, and cannot look into this.
@torch.library.custom_op("mpu::mapping", mutates_args=())
def _compiled_mapping(x: Tensor, forward: str, backward: str) -> Tensor:
    return _copy(x) if forward == "identity" else _COLLECTIVES[forward].run(x)


@_compiled_mapping.register_fake
def _empty_result(x: Tensor, forward: str, backward: str) -> Tensor:
    shape, ranks, (_, axis, growth) = list(x.shape), get_model_parallel_world_size(), _COLLECTIVES[forward]
    if growth:
        shape[axis] = shape[axis] * ranks if growth > 0 else shape[axis] // ranks
    return x.new_empty(shape)


_compiled_mapping.register_autograd(
    lambda ctx, grad: (
        grad if ctx.backward_name == "identity" else _compiled_mapping(grad, ctx.backward_name, "identity"),
        None,
        None,
    ),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "backward_name", inputs[2]),
)


def _map(x: Tensor, forward: str, backward: str) -> Tensor:
    return (_compiled_mapping if torch.compiler.is_compiling() else _Mapping.apply)(x, forward, backward)


def _map_in_model_group(x: Tensor, forward: str, backward: str) -> Tensor:
    return x if get_model_parallel_world_size() == 1 else _map(x, forward, backward)


def copy_to_model_parallel_region(x: Tensor) -> Tensor:
    """The identity, whose backward pass all-reduces the gradient over the tensor-parallel group."""
    return _map_in_model_group(x, "identity", "all-reduce")


def reduce_from_model_parallel_region(x: Tensor) -> Tensor:
    """An all-reduce over the tensor-parallel group, whose backward pass is the identity."""
    return _map_in_model_group(x, "all-reduce", "identity")


def largest_in_model_parallel_region(x: Tensor) -> Tensor:
    """The maximum over the tensor-parallel group, which has no gradient."""
    return _map_in_model_group(x.detach(), "maximum", "identity")


def scatter_to_model_parallel_region(x: Tensor) -> Tensor:
    """Keep this tensor rank's shard of the last axis. The backward pass all-gathers."""
    return _map_in_model_group(x, "shard features", "all-gather features")


def gather_from_model_parallel_region(x: Tensor) -> Tensor:
    """All-gather along the last axis. The backward pass keeps this tensor rank's shard."""
    whole = _map_in_model_group(x, "all-gather features", "shard features")
    if whole is not x and not torch.compiler.is_compiling():
        vars(whole)[GATHERED] = True
    return whole


def scatter_to_sequence_parallel_region(x: Tensor) -> Tensor:
    """Keep this tensor rank's sequence shard of [batch, seq, ...]. The backward pass all-gathers."""
    return _map_in_model_group(x, "shard tokens", "all-gather tokens")


def reduce_scatter_to_sequence_parallel_region(x: Tensor) -> Tensor:
    """Reduce-scatter [batch, seq, ...] along the sequence. The backward pass all-gathers."""
    return _map_in_model_group(x, "reduce-scatter tokens", "all-gather tokens")


def gather_from_sequence_parallel_region(x: Tensor, *, sum_gradient: bool = False) -> Tensor:
    """All-gather [batch, seq, ...] along the sequence. The backward pass keeps this rank's shard.

    With `sum_gradient` it reduce-scatters, which is right if each rank uses the result differently, as a
    column-parallel layer does.
    """
    return _map_in_model_group(
        x, "all-gather tokens", "reduce-scatter tokens" if sum_gradient else "shard tokens"
    )


def context_all_to_all(parts: Tensor) -> Tensor:
    """An all-to-all over the context-parallel group, which sends slice i of the first axis to rank i.

    With fewer slices than the group has ranks, it runs within each subgroup of that many consecutive ranks.
    """
    if get_context_parallel_group() is None:
        return parts
    return _map(parts, "context all-to-all", "context all-to-all")


def expert_all_to_all(parts: Tensor) -> Tensor:
    """An all-to-all over the expert-parallel group, which sends slice i of the first axis to rank i."""
    if get_expert_parallel_group() is None:
        return parts
    return _map(parts, "expert all-to-all", "expert all-to-all")


@dataclass
class _Exchange:
    """An uneven all-to-all in the expert group, and its adjoint. At most one of them is under way."""

    sent: list[int]
    received: list[int]
    pending: Pending | None = None

    def start(self, rows: Tensor, *, backward: bool) -> None:
        sizes = (self.received, self.sent) if backward else (self.sent, self.received)
        self.pending = start_row_exchange(rows, *sizes, get_expert_parallel_group())

    def finish(self) -> Tensor:
        assert self.pending is not None
        wait, self.pending = self.pending, None
        return wait()


class _StartExchange(torch.autograd.Function):
    """Its result is an empty tensor, whose only use is to tie it to `_FinishExchange` in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        exchange.start(rows, backward=False)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.finish(), None


class _FinishExchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.exchange.start(grad, backward=True)
        return grad.new_empty(0), None


def start_expert_exchange(rows: Tensor, sent: list[int], received: list[int]) -> Pending:
    """Start an `expert_exchange`, and return a function that waits for its result.

    Whatever is computed before that function is called overlaps the all-to-all. Autograd runs the backward pass in
    reverse order, so there it overlaps the gradient's all-to-all too.
    """
    if get_expert_parallel_group() is None:
        return lambda: rows
    exchange = _Exchange(sent, received)
    link = _StartExchange.apply(rows, exchange)
    return lambda: _FinishExchange.apply(link, exchange)


def expert_exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """An uneven all-to-all in the expert group. Rank i gets the next `sent[i]` rows, and sends `received[i]`."""
    return start_expert_exchange(rows, sent, received)()
