"""The output projection and the loss in one pass, a chunk of tokens at a time.

The full logits, which are the largest tensor of a language model's step, never exist.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from mpu._collectives import stack_ranks
from mpu._cross_entropy import ShardLoss
from mpu._groups import get_model_parallel_group, get_model_parallel_world_size
from mpu._mappings import copy_to_model_parallel_region
from mpu._products import input_gradient, output_of
from mpu._tensors import product_dtype, sum_dtype

# The logits in a chunk. A CPU's should stay near its cache, and a GPU needs large products to be kept busy.
_CPU_LOGITS, _GPU_LOGITS = 1 << 21, 1 << 28
_GPU_BYTES_A_LOGIT = (
    256  # A logit and its gradient take up to 8, so a chunk has a 32nd of the memory at most.
)
_FEWEST_ROWS, _CPU_ROWS, _ROW_MULTIPLE = 256, 512, 128

# Most probabilities lie below fp16's normal range. All lie within 1, so this cannot overflow.
_FP16_LIFT = 2.0**15


def loss_chunk_size(width: int, features: int, gpu_memory: int | None = None) -> int:
    """The tokens that `linear_cross_entropy` takes at a time by default, for a weight [width, features].

    `gpu_memory` is the device's, in bytes, or None on a CPU.
    """
    if gpu_memory is None:  # Each chunk reads and writes the weight's gradient, so it is not much smaller.
        rows = max(_CPU_LOGITS // width, min(features, _CPU_ROWS))
    else:
        rows = min(_GPU_LOGITS, gpu_memory // _GPU_BYTES_A_LOGIT) // width
    return max(_FEWEST_ROWS, rows // _ROW_MULTIPLE * _ROW_MULTIPLE)


@functools.cache
def _least_memory(device: torch.device, group: object) -> int:
    """Of the GPUs of the model `group`, whose ranks must cut the same chunks. Only the first call waits for them."""
    return int(
        stack_ranks(
            torch.tensor([torch.cuda.get_device_properties(device).total_memory], device=device)
        ).min()
    )


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """The product of two matrices, in fp32 if they are half."""
    if a.dtype == sum_dtype(a):
        return a @ b
    if a.device.type == "cpu":  # It has no kernel that mixes the types.
        return a.float() @ b.float()
    return torch.mm(a, b, out_dtype=torch.float32)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        loss: ShardLoss,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        wide = sum_dtype(weight)
        half = dtype in (torch.float16, torch.bfloat16)
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.empty_like(hidden, dtype=wide) if for_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=wide) if for_weight else None
        grad_bias = weight.new_zeros(len(weight), dtype=wide) if for_bias else None
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        counted = (target != loss.ignore_index).unsqueeze(1)
        losses = hidden.new_empty(len(hidden), dtype=wide)
        ctx.lift = _FP16_LIFT if dtype == torch.float16 else 1.0

        def take(chunk: slice) -> None:
            """A function, so that one chunk's logits are gone before the next one's are made."""
            x = hidden[chunk]  # [rows, hidden]
            logits = _wide_product(x, weight.t()) if half else output_of(x, weight)
            if bias is not None:
                logits += bias
            wanted = dtype if any(ctx.needs_input_grad) else None
            losses[chunk], grad = loss.evaluate_(logits, target[chunk], wanted, ctx.lift)  # [rows, width]
            if grad is None:
                return
            if grad_bias is not None:
                grad_bias.add_((grad * counted[chunk]).sum(0, dtype=wide))
            if grad_hidden is not None:
                grad_hidden[chunk] = (_wide_product if half else input_gradient)(grad, weight) * counted[
                    chunk
                ]
            if grad_weight is not None and (half or loss.width == 1):  # cuBLAS takes one row for a bias.
                grad_weight.add_(_wide_product(grad.t(), x * counted[chunk]))
            elif grad_weight is not None:  # oneDNN cannot add in place: it would take more memory, for 3%.
                grad_weight.addmm_(grad.t(), x * counted[chunk])

        for start in range(0, len(hidden), rows):
            take(slice(start, start + rows))
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Still fp32 here, so that the loss scale in `grad` comes before any rounding to a half type.
        scaled = [None if saved is None else saved.mul_(grad / ctx.lift) for saved in ctx.saved_tensors]
        return *scaled, None, None, None, None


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
) -> Tensor:
    """The summed cross entropy of `hidden @ weight.T + bias`, from this rank's rows of the vocabulary.

    `hidden` [..., features] and `target` [...] are the same on all model ranks, and so is the result.
    The gradients are made in the same pass, so it can be differentiated only once.
    """
    if hidden.shape[:-1] != target.shape:
        raise ValueError(
            f"Hidden states of shape {tuple(hidden.shape)} do not fit targets {tuple(target.shape)}"
        )
    width = len(weight)
    loss = ShardLoss(
        width, vocab_size or width * get_model_parallel_world_size(), label_smoothing, ignore_index
    )
    loss.check(target)
    if chunk_size is None:
        memory = _least_memory(hidden.device, get_model_parallel_group()) if hidden.is_cuda else None
        chunk_size = loss_chunk_size(width, weight.shape[1], memory)
    elif chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; it must be at least 1")
    if not torch.is_grad_enabled():
        hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
    dtype = product_dtype(hidden)
    hidden = copy_to_model_parallel_region(hidden).reshape(-1, hidden.shape[-1])
    with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
        return _LinearCrossEntropy.apply(hidden, weight, bias, target.reshape(-1), loss, chunk_size, dtype)
