"""Cross entropy over a vocabulary that is split across the model group."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mpu._collectives import stack_ranks
from mpu._groups import get_model_parallel_rank, get_model_parallel_world_size
from mpu._mappings import GATHERED
from mpu._tensors import check_token_ids, sum_dtype

# Not -inf: a rank that holds padding alone must still have a finite softmax.
_PADDING_LOGIT = -1e30


@dataclass(frozen=True)
class ShardLoss:
    """The loss and its gradient for one rank's `width` columns of logits."""

    width: int
    vocab_size: int
    label_smoothing: float
    ignore_index: int

    def check(self, target: Tensor) -> None:
        ranks = get_model_parallel_world_size()
        if self.vocab_size > self.width * ranks:
            raise ValueError(f"{ranks} shard(s) of {self.width} logits cannot hold {self.vocab_size} tokens")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing is {self.label_smoothing}; it must be from 0 to 1")
        check_token_ids(target, self.vocab_size, self.ignore_index)

    def evaluate_(
        self, logits: Tensor, target: Tensor, gradient: torch.dtype | None, lift: float = 1.0
    ) -> tuple[Tensor, Tensor | None]:
        """The loss of each row of `logits` [rows, width], and `lift` times its gradient, of type `gradient`.

        It may overwrite the logits. The caller must mask the gradients of ignored rows, which it can do
        on a smaller tensor.
        """
        start = get_model_parallel_rank() * self.width
        real = max(0, min(self.width, self.vocab_size - start))
        peak, spread = 1 - self.label_smoothing, self.label_smoothing / self.vocab_size
        column = (target - start).clamp(0, self.width - 1).unsqueeze(1)
        owned = (target >= start) & (target < start + real)
        kernels = _triton_kernels() if logits.is_cuda and logits.dtype == torch.float32 else None

        # The logit that the smoothed target expects. Each rank knows one term of it.
        expected = torch.where(owned, logits.gather(1, column).squeeze(1), 0) * peak
        if kernels:
            log_sum, sums = kernels.row_statistics(logits, real)
        else:
            sums = logits[:, :real].sum(1) if spread else None
            logits[:, real:].fill_(_PADDING_LOGIT)
            largest = logits.amax(1)
            probabilities = torch.softmax(logits, 1, out=logits)
            log_sum = largest - probabilities.amax(1).log()
        if spread:
            expected += sums * spread

        # One collective, where a global maximum, sum and target would take three.
        log_sums, expected = stack_ranks(torch.stack([log_sum, expected])).unbind(1)
        log_total = log_sums.logsumexp(0)
        losses = torch.where(target == self.ignore_index, 0, log_total - expected.sum(0))
        if gradient is None:
            return losses, None
        if kernels:
            return losses, kernels.row_gradients(
                logits, real, log_total, target - start, spread, peak, lift, gradient
            )
        if len(log_sums) > 1:
            probabilities.mul_((log_sum - log_total).exp().unsqueeze(1))
        if spread:
            probabilities[:, :real].sub_(spread)
        probabilities.scatter_add_(1, column, owned.unsqueeze(1).to(logits.dtype) * -peak)
        return losses, (probabilities if lift == 1 else probabilities.mul_(lift)).to(gradient)


@functools.cache
def _triton_kernels() -> Any:
    """None without Triton, which comes with torch for CUDA, or without the C compiler that it needs."""
    compilers = (os.environ.get("CC", "gcc"), "clang")
    if importlib.util.find_spec("triton") is None or not any(map(shutil.which, compilers)):
        return None
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return None
    return (
        importlib.import_module("mpu._loss_kernels") if torch.cuda.get_device_capability() >= (8, 0) else None
    )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: ShardLoss) -> Tensor:
        work = logits.to(sum_dtype(logits), memory_format=torch.contiguous_format, copy=True)
        wanted = work.dtype if ctx.needs_input_grad[0] else None
        losses, gradient = loss.evaluate_(work.view(-1, loss.width), target.reshape(-1), wanted)
        ctx.save_for_backward(
            None if gradient is None else gradient.view_as(work), target == loss.ignore_index
        )
        return losses.view(target.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        gradient, ignored = ctx.saved_tensors
        return gradient * grad.masked_fill(ignored, 0).unsqueeze(-1), None, None


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    *,
    vocab_size: int | None = None,
) -> Tensor:
    """The fp32 loss of each token, from this rank's columns of the logits. An ignored token's is 0.

    Give `vocab_size` where the vocabulary is padded: later columns then take no part in the softmax or
    the smoothing. Gathered logits, which would count each token once a rank, are refused.
    """
    width, ranks = vocab_parallel_logits.shape[-1], get_model_parallel_world_size()
    if vocab_parallel_logits.shape[:-1] != target.shape:
        raise ValueError(
            f"Logits of shape {tuple(vocab_parallel_logits.shape)} do not fit targets {tuple(target.shape)}"
        )
    whole_vocabulary = vocab_size is not None and width >= vocab_size > 1
    if ranks > 1 and (whole_vocabulary or hasattr(vocab_parallel_logits, GATHERED)):
        raise ValueError(
            f"The logits are gathered: each of {ranks} ranks has all {width} columns. "
            "Pass this rank's share (gather_output=False), or use torch's cross_entropy."
        )
    loss = ShardLoss(width, vocab_size or width * ranks, label_smoothing, ignore_index)
    loss.check(target)
    return _CrossEntropy.apply(vocab_parallel_logits, target, loss)
