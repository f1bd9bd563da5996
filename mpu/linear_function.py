"""The forward and backward pass of a linear layer, with the collectives that overlap its matmuls."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpu.collective_matmuls import (
    all_gather_and_multiply,
    multiply_and_all_reduce,
    multiply_and_reduce_scatter,
)
from mpu.collectives import (
    start_all_reduce,
    start_concatenation,
    start_sequence_reduce_scatter,
)
from mpu.cpu_matmul import beats_torch
from mpu.fp8 import FORWARD_TYPE, GRADIENT_TYPE, quantize
from mpu.groups import get_model_parallel_world_size
from mpu.mappings import reduce_from_model_parallel_region, reduce_scatter_to_sequence_parallel_region
from mpu.matmuls import matmul
from mpu.tensors import matmul_dtype
from mpu.weight_gradients import add_weight_gradient, main_grad_of, weight_gradients_are_deferred

# How the tensor-parallel ranks hold a layer's input or its result, and so which collectives it needs.
LOCAL, REPLICATED, SEQUENCE_SHARD = "local", "replicated", "sequence shard"


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    held_as: str = LOCAL,
    summed_as: str = LOCAL,
    overlap: bool = False,
    fp8: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear` through `matmul`. The weight's gradient is added to its `main_grad`, if it has one.

    held_as: with REPLICATED, backward all-reduces the input's gradient over the tensor group. With SEQUENCE_SHARD,
        `x` is this rank's shard of [batch, seq, inputs], and the result has the whole sequence.
    summed_as: with REPLICATED, the result is all-reduced over the tensor group, and with SEQUENCE_SHARD it is
        reduce-scattered along the sequence. Add a bias afterwards.
    overlap: cut each matmul that waits for a collective, or that one waits for, into pieces that run beside it.
    fp8: quantize the operands of all three matmuls.
    """
    if summed_as != LOCAL and (bias is not None or held_as != LOCAL):
        raise ValueError("A result that is summed over the ranks must have a local input and no bias")
    if summed_as != LOCAL and not overlap:
        y = linear(x, weight, fp8=fp8, out_dtype=out_dtype)
        if summed_as == SEQUENCE_SHARD:
            return reduce_scatter_to_sequence_parallel_region(y)
        return reduce_from_model_parallel_region(y)
    dtype = matmul_dtype(x)
    if dtype != x.dtype or dtype != weight.dtype:  # Autocast does not reach into a custom backward pass.
        x, weight = x.to(dtype), weight.to(dtype)
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    out_dtype, main_grad = out_dtype or dtype, main_grad_of(weight)
    if torch.compiler.is_compiling() and not x.requires_grad:
        main_grad = None  # With no input gradient to return, the compiler would drop the backward operator.
    if (
        main_grad is None
        and held_as == summed_as == LOCAL
        and out_dtype == dtype
        and not (fp8 or beats_torch(weight))
    ):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        y = _Linear.apply(x, weight, bias, main_grad, held_as, summed_as, overlap, fp8, out_dtype)
    else:
        y = _forward(x, weight, bias, held_as, summed_as, overlap, fp8, out_dtype)[0]
    if SEQUENCE_SHARD in (held_as, summed_as):
        return y.view(len(x), _scaled_tokens(x.shape[1], held_as, summed_as), *x.shape[2:-1], y.shape[1])
    return y.view(*x.shape[:-1], y.shape[1])


def _scaled_tokens(tokens: int, held_as: str, summed_as: str) -> int:
    """How many tokens the result has, if the input has so many."""
    if held_as == SEQUENCE_SHARD:
        return tokens * get_model_parallel_world_size()
    return tokens // get_model_parallel_world_size() if summed_as == SEQUENCE_SHARD else tokens


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    held_as: str,
    summed_as: str,
    overlap: bool,
    fp8: bool,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the output [tokens, outputs], the input to save for backward, and that input's fp8 scale."""
    scales, compiled = [], torch.compiler.is_compiling()
    if fp8:  # A sequence shard is quantized before it is gathered, so that half as many bytes travel.
        x, x_scale = quantize(x, FORWARD_TYPE, is_shard=held_as == SEQUENCE_SHARD)
        weight, weight_scale = quantize(weight, FORWARD_TYPE)
        scales = [x_scale, weight_scale]
    if summed_as != LOCAL or (overlap and held_as == SEQUENCE_SHARD):
        y = (_pieces_operator if compiled else _in_pieces)(
            x, weight, bias, scales, held_as, summed_as, out_dtype
        )
    else:
        whole = (_gather_operator if compiled else _gather_sequence)(x) if held_as == SEQUENCE_SHARD else x
        y = matmul(
            whole.reshape(-1, x.shape[-1]), weight.t(), bias=bias, scales=_pair(scales), out_dtype=out_dtype
        )
    return y, x, scales[0] if scales else None


def _pair(scales: list[Tensor], second: int = 1) -> tuple[Tensor, Tensor] | None:
    return (scales[0], scales[second]) if scales else None


def _in_pieces(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: list[Tensor],
    held_as: str,
    summed_as: str,
    out_dtype: torch.dtype,
) -> Tensor:
    """The forward pass with its collective beside it."""

    def multiply(tokens: Tensor, out: Tensor) -> Tensor:
        return matmul(tokens, weight.t(), bias=bias, scales=_pair(scales), out=out)

    if held_as == SEQUENCE_SHARD:
        return all_gather_and_multiply(x, multiply, len(weight), out_dtype)[0]
    run = multiply_and_reduce_scatter if summed_as == SEQUENCE_SHARD else multiply_and_all_reduce
    return run(x, multiply, len(weight), out_dtype)


class _Linear(torch.autograd.Function):
    """With sequence parallelism, it saves the local shard of the input and all-gathers it again in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        main_grad: Tensor | None,
        held_as: str,
        summed_as: str,
        overlap: bool,
        fp8: bool,
        out_dtype: torch.dtype,
    ) -> Tensor:
        y, saved_x, x_scale = _forward(x, weight, bias, held_as, summed_as, overlap, fp8, out_dtype)
        # The weight is saved as it is and quantized again, because FSDP frees it between the passes.
        ctx.save_for_backward(saved_x, x_scale, weight, main_grad)
        ctx.held_as, ctx.is_scattered, ctx.overlap = held_as, summed_as == SEQUENCE_SHARD, overlap
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, weight, main_grad = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        shape, dtype = x.shape, weight.dtype
        grad = (grad if grad.dtype == dtype else grad.to(dtype)).contiguous()
        grad_bias = grad.sum(0) if for_bias else None
        if ctx.held_as != SEQUENCE_SHARD:
            x = x.reshape(-1, shape[-1])

        grad_t, scales = grad.t(), []
        if x_scale is not None:  # Out here, the compiler fuses each cast with its change of layout.
            grad, grad_scale = quantize(grad, GRADIENT_TYPE, is_shard=ctx.is_scattered)
            weight, weight_scale = quantize(weight, FORWARD_TYPE)
            grad_t, scales = grad.t().contiguous(), [grad_scale, weight_scale, x_scale]
            weight = weight.t().contiguous().t()
            x = x if ctx.held_as == SEQUENCE_SHARD else x.t().contiguous().t()

        if ctx.is_scattered:
            grad = grad.view(shape[0], -1, grad.shape[1])

        communicates = ctx.held_as != LOCAL or ctx.is_scattered
        opaque = torch.compiler.is_compiling() and (main_grad is not None or communicates)
        grad_x, grad_weight = (_gradients_operator if opaque else _gradients)(
            grad,
            grad_t,
            x,
            weight,
            scales,
            main_grad,
            ctx.held_as,
            ctx.overlap,
            for_x,
            for_weight,
            dtype,
            opaque,
        )
        return (
            grad_x.view(shape) if for_x else None,
            grad_weight if for_weight and main_grad is None else None,
            grad_bias,
            *[None] * 6,
        )


def _gather_sequence(x: Tensor) -> Tensor:
    return start_concatenation(x, 1)()


def _gradients(
    grad: Tensor,
    grad_t: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: list[Tensor],
    main_grad: Tensor | None,
    held_as: str,
    overlap: bool,
    for_x: bool,
    for_weight: bool,
    dtype: torch.dtype,
    compiled: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and the weight. One that is unwanted, or went to `main_grad`, is empty.

    The input is all-gathered while its gradient is computed, and that is reduced while the weight's is. If the
    weight's is deferred or unwanted, `overlap` reduces the input's in pieces beside its own matmul. A `grad` with three
    axes is a sequence shard, and is all-gathered in pieces beside the matmul of the input's gradient.
    `scales` are those of `grad`, `weight` and `x` if they are fp8.
    """
    gathering = start_concatenation(x, 1) if held_as == SEQUENCE_SHARD and for_weight else None
    reducing = grad_weight = None
    has_weight_matmul = for_weight and (main_grad is None or not weight_gradients_are_deferred())

    def multiply(rows: Tensor, out: Tensor) -> Tensor:
        return matmul(rows, weight, scales=_pair(scales), out=out)

    if grad.dim() == 3:
        grad_x, shards = all_gather_and_multiply(grad, multiply, weight.shape[1], dtype)
        grad_t = shards.transpose(0, 1).flatten(0, 2).t()
    elif for_x and overlap and held_as == REPLICATED and not has_weight_matmul:
        grad_x = multiply_and_all_reduce(grad, multiply, weight.shape[1], dtype)
    elif for_x and overlap and held_as == SEQUENCE_SHARD and not has_weight_matmul:
        by_sample = grad.view(len(x), -1, grad.shape[1])
        grad_x = multiply_and_reduce_scatter(by_sample, multiply, weight.shape[1], dtype).view(x.shape)
    elif for_x:
        grad_x = matmul(grad, weight, scales=_pair(scales), out_dtype=dtype)
        if held_as == SEQUENCE_SHARD:
            reducing = start_sequence_reduce_scatter(grad_x.view(len(x), -1, *x.shape[2:]))
        elif held_as == REPLICATED:
            reducing = start_all_reduce(grad_x)
    if for_weight:
        x = x if gathering is None else gathering().flatten(0, -2)
        pair = _pair(scales, 2)
        if main_grad is None:
            grad_weight = matmul(grad_t, x, scales=pair, out_dtype=dtype)
        else:
            add_weight_gradient(main_grad, grad_t, x, pair, borrowed=compiled)
    if reducing is not None:
        grad_x = reducing()
    return (
        grad_x if for_x else grad.new_empty(0, dtype=dtype),
        grad.new_empty(0, dtype=dtype) if grad_weight is None else grad_weight,
    )


# torch.compile can trace neither a collective that is left running nor an addition to `main_grad`, so it gets these
# as opaque operators. The last does not declare that it writes to `main_grad`: the graph never reads that buffer,
# and the compiler would copy it. The input's gradient, which it returns, keeps it in the graph.
_gather_operator = torch.library.custom_op("mpu::gather_sequence", _gather_sequence, mutates_args=())
_pieces_operator = torch.library.custom_op("mpu::linear_in_pieces", _in_pieces, mutates_args=())
_gradients_operator = torch.library.custom_op("mpu::linear_gradients", _gradients, mutates_args=())


@_gather_operator.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(len(x), x.shape[1] * get_model_parallel_world_size(), *x.shape[2:])


@_pieces_operator.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: list[Tensor],
    held_as: str,
    summed_as: str,
    out_dtype: torch.dtype,
) -> Tensor:
    return x.new_empty(
        _scaled_tokens(x.numel() // x.shape[-1], held_as, summed_as), weight.shape[0], dtype=out_dtype
    )


@_gradients_operator.register_fake
def _(
    grad: Tensor,
    grad_t: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: list[Tensor],
    main_grad: Tensor | None,
    held_as: str,
    overlap: bool,
    for_x: bool,
    for_weight: bool,
    dtype: torch.dtype,
    compiled: bool,
) -> tuple[Tensor, Tensor]:
    returns_weight_gradient = for_weight and main_grad is None
    return (
        grad.new_empty(x.shape if for_x else 0, dtype=dtype),
        grad.new_empty(weight.shape if returns_weight_gradient else 0, dtype=dtype),
    )
