"""Cross entropy over a vocabulary that is sharded across the tensor-parallel ranks."""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mpu.collectives import stack_ranks
from mpu.fast_paths import FUSED_LOSS
from mpu.groups import get_model_parallel_rank, get_model_parallel_world_size
from mpu.mappings import GATHERED
from mpu.tensors import check_token_ids, sum_dtype

# Not -inf: a rank that holds padding alone must still have a finite softmax.
_PADDING_LOGIT = -1e30


@dataclass(frozen=True)
class ShardLoss:
    """The loss and its gradient for one rank's `width` columns of logits.

    With a `softcap`, the loss is that of softcap * tanh(logits / softcap). With `z_loss`, the gradient is
    that of the loss plus z_loss * logsumexp(logits) ** 2.
    """

    width: int
    vocab_size: int
    label_smoothing: float
    ignore_index: int
    softcap: float = 0.0
    z_loss: float = 0.0

    def check(self, target: Tensor) -> None:
        ranks = get_model_parallel_world_size()
        if self.vocab_size > self.width * ranks:
            raise ValueError(f"{ranks} shard(s) of {self.width} logits cannot hold {self.vocab_size} tokens")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing is {self.label_smoothing}; it must be from 0 to 1")
        check_token_ids(target, self.vocab_size, self.ignore_index)

    @property
    def first_id(self) -> int:
        return get_model_parallel_rank() * self.width

    @property
    def real_columns(self) -> int:
        """How many of this rank's columns are tokens. The rest are padding."""
        return max(0, min(self.width, self.vocab_size - self.first_id))

    def evaluate_(
        self,
        logits: Tensor,
        target: Tensor,
        *,
        gradient: bool,
        lift: float = 1.0,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the fp32 loss and log-sum-exp of each row of `logits` [rows, width], and overwrite the logits.

        With `gradient`, they become `lift` times the loss's gradient. The caller masks the losses and gradients of
        ignored rows, which it can do on smaller tensors. `offsets` [rows] are what this rank has subtracted from each
        row's logits. They matter only to the z-loss, and when other ranks have the rest of the vocabulary.
        """
        real, columns = self.real_columns, target - self.first_id if self.first_id else target
        peak, uniform = 1 - self.label_smoothing, self.label_smoothing / self.vocab_size
        rows_of = (_fused_rows(logits.device, logits.dtype) if FUSED_LOSS.enabled else None) or _ReferenceRows
        rows = rows_of(logits, columns, real, peak, uniform, lift, self.softcap)
        if get_model_parallel_world_size() == 1 and not self.z_loss:
            log_total, expected = rows.measure(overwrite=gradient)
        else:
            log_sum, expected = rows.measure(overwrite=False)
            if offsets is not None:
                owned = (columns >= 0) & (columns < real)
                log_sum, expected = log_sum + offsets, expected + offsets * (peak * owned + uniform * real)
            # One collective, where a global maximum, sum and target would take three.
            log_sums, terms = stack_ranks(torch.stack([log_sum, expected])).unbind(1)
            log_total, expected = log_sums.logsumexp(0), terms.sum(0)
            if gradient:
                own_total = log_total if offsets is None else log_total - offsets
                # The z-loss multiplies the softmax by 1 + 2 z_loss logsumexp, as a smaller denominator would.
                rows.overwrite(
                    own_total - (2 * self.z_loss * log_total).log1p() if self.z_loss else own_total
                )
        return log_total - expected, log_total


@dataclass
class _Rows:
    """A rank's logits [rows, width], of which the first `real` columns are tokens, and each row's target column.

    The smoothed target gives every token the probability `uniform`, and the correct one `peak` more.
    """

    logits: Tensor
    columns: Tensor
    real: int
    peak: float
    uniform: float
    lift: float
    softcap: float = 0.0

    def measure(self, overwrite: bool) -> tuple[Tensor, Tensor]:
        """Return each row's log-sum-exp, and this rank's part of the expected logit under the smoothed target.

        Pass `overwrite` if this rank has the whole vocabulary. The logits then become their gradient at once.
        """
        raise NotImplementedError

    def overwrite(self, log_totals: Tensor) -> None:
        """After `measure`, replace the logits by their gradient, given the whole vocabulary's log-sum-exps."""
        raise NotImplementedError


class _ReferenceRows(_Rows):
    def measure(self, overwrite: bool) -> tuple[Tensor, Tensor]:
        logits = self.logits.to(sum_dtype(self.logits))
        if self.softcap:
            squashed = torch.div(logits, self.softcap).tanh_()
            torch.mul(squashed, self.softcap, out=logits)
            self._slopes = squashed.square_().neg_().add_(1)
        self._owned = ((self.columns >= 0) & (self.columns < self.real)).unsqueeze(1)
        self._index = self.columns.clamp(0, logits.shape[1] - 1).unsqueeze(1)
        expected = torch.where(self._owned, logits.gather(1, self._index), 0).squeeze(1) * self.peak
        if self.uniform:
            expected += logits[:, : self.real].sum(1) * self.uniform
        logits[:, self.real :].fill_(_PADDING_LOGIT)
        largest = logits.amax(1)
        self._softmax = torch.softmax(logits, 1, out=logits)
        self._log_sums = largest - self._softmax.amax(1).log()
        if overwrite:
            self._subtract_target()
        return self._log_sums, expected

    def overwrite(self, log_totals: Tensor) -> None:
        self._softmax.mul_((self._log_sums - log_totals).exp().unsqueeze(1))
        self._subtract_target()

    def _subtract_target(self) -> None:
        grad = self._softmax
        if self.uniform:
            grad[:, : self.real].sub_(self.uniform)
        grad.scatter_add_(1, self._index, self._owned.to(grad.dtype) * -self.peak)
        if self.softcap:
            grad.mul_(self._slopes)
        if self.lift != 1:
            grad.mul_(self.lift)
        if grad is not self.logits:
            self.logits.copy_(grad)


class _TritonRows(_Rows):
    def _launch(self, **options: Any) -> tuple[Tensor, Tensor]:
        from mpu.loss_kernels import cross_entropy_rows

        return cross_entropy_rows(
            self.logits, self.columns, self.real, self.peak, self.uniform, self.lift, self.softcap, **options
        )

    def measure(self, overwrite: bool) -> tuple[Tensor, Tensor]:
        return self._launch(overwrite=overwrite)

    def overwrite(self, log_totals: Tensor) -> None:
        self._launch(log_sums=log_totals, overwrite=True)


def runs_triton(device: torch.device) -> bool:
    """Whether Triton kernels can run on `device`, which needs Triton and a GPU from the A100 on."""
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def _fused_rows(device: torch.device, dtype: torch.dtype) -> type[_Rows] | None:
    """The Triton kernel, if it compiles for this device and agrees with the reference on a small case."""
    if dtype == torch.float64 or not runs_triton(device):
        return None

    def results(rows_of: type[_Rows]) -> Tensor:
        logits = torch.arange(4 * 208, device=device).square().remainder(1009).sin().view(4, 208) * 3
        columns = torch.arange(4, device=device) * 70 - 3
        whole, split = (rows_of(logits.to(dtype, copy=True), columns, 200, 0.9, 5e-4, 2.0) for _ in range(2))
        measured = [*whole.measure(overwrite=True), *split.measure(overwrite=False)]
        split.overwrite(measured[0] + 1)
        return torch.cat([own.flatten().float() for own in (*measured, whole.logits, split.logits)])

    def check() -> type[_Rows] | None:
        if torch.allclose(results(_TritonRows), results(_ReferenceRows), rtol=0.02, atol=1e-4):
            return _TritonRows
        FUSED_LOSS.fail("its results differ from the reference's")
        return None

    return FUSED_LOSS.run(check, lambda: None)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: ShardLoss) -> Tensor:
        work = logits.to(sum_dtype(logits), memory_format=torch.contiguous_format, copy=True)
        wanted = ctx.needs_input_grad[0]
        losses, _ = loss.evaluate_(work.view(-1, loss.width), target.reshape(-1), gradient=wanted)
        ignored = target == loss.ignore_index
        ctx.save_for_backward(work if wanted else None, ignored)
        return losses.view(target.shape).masked_fill(ignored, 0)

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
    """Return the fp32 loss of each token from this rank's shard of the logits. An ignored token's loss is 0.

    Give `vocab_size` if the vocabulary is padded, so that the padding takes no part in the softmax or the smoothing.
    Logits that have been gathered are refused, since they would count each token once for each rank.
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
