"""The loss's work on each logit in two passes of Triton, where torch's own kernels take five."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _statistics(logits, out, width, real, rows, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    largest = tl.full([BLOCK], -1e30, tl.float32)
    exponentials, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * width + columns, columns < width, other=0.0)
        total += tl.where(columns < real, x, 0.0)
        x = tl.where(columns < real, x, -1e30)
        larger = tl.maximum(largest, x)
        exponentials = exponentials * tl.exp(largest - larger) + tl.exp(x - larger)
        largest = larger
    top = tl.max(largest)
    tl.store(out + row, top + tl.log(tl.sum(exponentials * tl.exp(largest - top))))
    tl.store(out + rows + row, tl.sum(total))


@triton.jit
def _gradient(logits, out, log_totals, targets, width, real, spread, peak, lift, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + columns, columns < width)
    grad = (
        tl.exp(x - tl.load(log_totals + row))
        - spread
        - tl.where(columns == tl.load(targets + row), peak, 0.0)
    )
    tl.store(out + row * width + columns, tl.where(columns < real, grad * lift, 0.0), columns < width)


def row_statistics(logits: Tensor, real: int) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the sum of the first `real` columns of each row."""
    rows, width = logits.shape
    out = logits.new_empty(2, rows)
    _statistics[(rows,)](logits, out, width, real, rows, BLOCK=_BLOCK, num_warps=8)
    return out[0], out[1]


def row_gradients(
    logits: Tensor,
    real: int,
    log_totals: Tensor,
    targets: Tensor,
    spread: float,
    peak: float,
    lift: float,
    dtype: torch.dtype,
) -> Tensor:
    """`lift` times the softmax, less `spread` everywhere and `peak` in each row's column of `targets`."""
    rows, width = logits.shape
    out = torch.empty_like(logits, dtype=dtype)
    grid = (rows, triton.cdiv(width, _BLOCK))
    _gradient[grid](
        logits, out, log_totals, targets, width, real, spread, peak, lift, BLOCK=_BLOCK, num_warps=8
    )
    return out
