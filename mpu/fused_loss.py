"""The output projection fused with the cross entropy, computed a chunk of tokens at a time.

The full logits would be the largest tensor of a training step. Here they exist all at once only if they are small.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mpu.collectives import stack_ranks
from mpu.cross_entropy import ShardLoss
from mpu.groups import get_model_parallel_group, get_model_parallel_world_size
from mpu.mappings import copy_to_model_parallel_region
from mpu.matmuls import matmul
from mpu.tensors import matmul_dtype, sum_dtype
from mpu.weight_gradients import add_weight_gradient, main_grad_of

# The logits in a chunk. A CPU's should stay near its cache, and a GPU needs large matmuls to be kept busy.
_CPU_LOGITS, _GPU_LOGITS = 1 << 21, 1 << 29
_GPU_BYTES_A_LOGIT = 128  # A half logit takes 2 bytes, so a chunk has at most a 64th of the memory.
_FEWEST_ROWS, _CPU_ROWS, _ROW_MULTIPLE = 256, 512, 128

# Most probabilities lie below fp16's normal range. All lie within 1, so this cannot overflow.
_FP16_LIFT = 2.0**15
_ROWS_IN_THE_CENTER = 1024


def loss_chunk_size(width: int, features: int, gpu_memory: int | None = None) -> int:
    """The number of tokens that `linear_cross_entropy` processes at a time, for a weight [width, features].

    `gpu_memory` is the device's memory in bytes, or None on a CPU.
    """
    if gpu_memory is None:  # Each chunk reads and writes the weight's gradient, so it is not much smaller.
        rows = max(_CPU_LOGITS // width, min(features, _CPU_ROWS))
    else:
        rows = min(_GPU_LOGITS, gpu_memory // _GPU_BYTES_A_LOGIT) // width
    return max(_FEWEST_ROWS, rows // _ROW_MULTIPLE * _ROW_MULTIPLE)


@functools.cache
def _least_memory(device: torch.device, group: object) -> int:
    """The smallest GPU memory in the tensor `group`, whose ranks must use the same chunks. It is gathered once."""
    memory = torch.tensor([torch.cuda.get_device_properties(device).total_memory], device=device)
    return int(stack_ranks(memory).min())


def _center_of(weight: Tensor, real_rows: int) -> Tensor:
    """About the mean row of the output head. Subtracting it from every row leaves the softmax as it is.

    A trained model's logits may share a large offset. GPT-2's lie near -82, where bf16 has steps of 0.5, which
    raises its perplexity by 1%. The centered head gives logits near 0, which half precision holds well.
    """
    rows = max(1, real_rows)
    return weight[: rows : max(1, rows // _ROWS_IN_THE_CENTER)].mean(0)


def loss_keeps_logits(tokens: int, features: int, chunk_size: int, dtype: torch.dtype) -> bool:
    """Whether the logits' gradient is kept for the backward pass, where the head has a `main_grad`.

    The head's gradient can then be added straight to that, since its factor is known by then. Otherwise it is summed
    in a second fp32 buffer during the forward pass. The choice is whichever takes less memory, but fp16 lacks the
    range for the factor.
    """
    return dtype != torch.float16 and (tokens - chunk_size) * dtype.itemsize <= 4 * features


class _LinearCrossEntropy(torch.autograd.Function):
    """The forward pass computes the gradients too, and the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        main_grad: Tensor | None,
        target: Tensor,
        loss: ShardLoss,
        rows: int,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor | None]:
        wide, trains = sum_dtype(weight), any(ctx.needs_input_grad)
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        ctx.main_grad, ctx.rows = main_grad, rows
        ctx.lift = _FP16_LIFT if dtype == torch.float16 else 1.0
        accumulates = for_weight and main_grad is not None
        keeps_logits = accumulates and loss_keeps_logits(len(hidden), hidden.shape[1], rows, dtype)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        counted = (target != loss.ignore_index).unsqueeze(1)
        is_centered = trains and dtype != wide and not loss.softcap  # A shift would change capped logits.
        center = _center_of(weight, loss.real_columns) if is_centered else None
        head = weight if center is None else weight - center
        losses, log_sums, grads_of_hidden, grads_of_logits = [], [], [], []
        grad_weight: Tensor | None = None
        grad_bias = weight.new_zeros(len(weight), dtype=wide) if for_bias else None

        def take(x: Tensor, target: Tensor, counted: Tensor, counted_x: Tensor) -> None:
            """One chunk. It is a function, so that its logits are freed before the next chunk's are made."""
            nonlocal grad_weight
            logits = matmul(x, head.t(), out_dtype=dtype if trains else wide)  # [rows, width]
            if bias is not None:
                logits += bias
            offsets = None
            if center is not None and (loss.z_loss or get_model_parallel_world_size() > 1):
                offsets = matmul(x, center.unsqueeze(1), out_dtype=wide).squeeze(1)
            own, log_sum = loss.evaluate_(logits, target, gradient=trains, lift=ctx.lift, offsets=offsets)
            losses.append(own)
            log_sums.append(log_sum)
            grad = logits
            if grad_bias is not None:
                grad_bias.add_((grad * counted).sum(0, dtype=wide))
            if for_hidden:  # Only fp16 lacks the range for the lifted gradient.
                grads_of_hidden.append(matmul(grad, weight, out_dtype=dtype if ctx.lift == 1 else wide))
            if keeps_logits:
                grads_of_logits.append(grad)
            elif for_weight:
                if grad_weight is None and grad.is_cpu:  # The CPU's fastest kernels are those that add.
                    grad_weight = torch.zeros_like(weight, dtype=wide)
                grad_weight = matmul(grad.t(), counted_x, out_dtype=wide, add_to=grad_weight)

        counted_hidden = hidden * counted if for_weight and not keeps_logits else hidden
        chunks = (own.split(rows) for own in (hidden, target, counted, counted_hidden))
        for chunk in zip(*chunks, strict=True):
            take(*chunk)
        grad_hidden = _joined(grads_of_hidden) if for_hidden else None
        kept = [hidden, *grads_of_logits] if keeps_logits else []
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias, counted, *kept)
        total = _joined(losses).masked_fill_(~counted.squeeze(1), 0).sum()
        if not loss.z_loss:
            return total, None
        squares = _joined(log_sums).square().masked_fill_(~counted.squeeze(1), 0).sum()
        ctx.mark_non_differentiable(squares)
        return total + loss.z_loss * squares, squares

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, grad_bias, counted, *kept = ctx.saved_tensors
        # The factor is fp32 and has the loss scale in it, so it comes before any rounding to fp16.
        factor = grad if ctx.lift == 1 else grad / ctx.lift
        token_factors = counted * factor
        if grad_hidden is not None:
            grad_hidden.mul_(token_factors)
        if kept:
            hidden, *grads_of_logits = kept
            scaled_hidden = torch.mul(hidden, token_factors, out=torch.empty_like(hidden))
            for grad_logits, x in zip(grads_of_logits, scaled_hidden.split(ctx.rows), strict=True):
                add_weight_gradient(ctx.main_grad, grad_logits.t(), x, None, borrowed=False)
        elif grad_weight is not None and ctx.main_grad is not None:
            ctx.main_grad.data.addcmul_(grad_weight, factor)
            grad_weight = None
        scaled = [None if saved is None else saved.mul_(factor) for saved in (grad_weight, grad_bias)]
        return grad_hidden, *scaled, *[None] * 5


def _joined(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    vocab_size: int | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    chunk_size: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Return the summed cross entropy of `hidden @ weight.T + bias`, where `weight` is sharded by vocabulary.

    `hidden` [..., features] and `target` [...] are the same on all tensor ranks, and so is the result. The gradients
    are computed in the same pass, so the result can be differentiated only once. In half precision, the logits are
    half too and are overwritten by their gradient. If no gradient is needed, they are fp32.

    With a `softcap`, each logit x is first replaced by softcap * tanh(x / softcap).
    """
    options = ShardLoss(len(weight), vocab_size or 0, label_smoothing, ignore_index, softcap or 0.0)
    return _fused_loss(hidden, weight, target, bias, options, chunk_size)[0]


def linear_cross_entropy_with_z_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    z_loss: float,
    *,
    bias: Tensor | None = None,
    vocab_size: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Like `linear_cross_entropy`, plus `z_loss` times each token's squared log-sum-exp, as in PaLM.

    Returns that total, and for logging the sum of the squares alone, which has no gradient.
    """
    if z_loss <= 0:
        raise ValueError(f"z_loss is {z_loss}; it must be above 0")
    options = ShardLoss(len(weight), vocab_size or 0, label_smoothing, -100, softcap or 0.0, z_loss)
    return _fused_loss(hidden, weight, target, bias, options, None)


def _fused_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    loss: ShardLoss,
    chunk_size: int | None,
) -> tuple[Tensor, Tensor]:
    if hidden.shape[:-1] != target.shape:
        raise ValueError(
            f"Hidden states of shape {tuple(hidden.shape)} do not fit targets {tuple(target.shape)}"
        )
    width = len(weight)
    loss = replace(loss, vocab_size=loss.vocab_size or width * get_model_parallel_world_size())
    loss.check(target)
    if chunk_size is None:
        memory = _least_memory(hidden.device, get_model_parallel_group()) if hidden.is_cuda else None
        chunk_size = loss_chunk_size(width, weight.shape[1], memory)
    elif chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; it must be at least 1")
    if not torch.is_grad_enabled():
        hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
    dtype = matmul_dtype(hidden)
    hidden = copy_to_model_parallel_region(hidden).reshape(-1, hidden.shape[-1])
    with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
        return _LinearCrossEntropy.apply(
            hidden, weight, bias, main_grad_of(weight), target.reshape(-1), loss, chunk_size, dtype
        )
