"""The Triton kernel that turns a row of logits into its loss and, in place, its gradient.

`cross_entropy.py` has the PyTorch reference.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Wide blocks leave few rows in flight, so that the second pass over a row finds it in the L2 cache.
_WIDEST_BLOCK, _COLUMNS_PER_WARP = 16384, 512


@triton.jit
def _tanh(x):  # type: ignore[no-untyped-def]
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]
    logits,
    columns_of_targets,
    log_sums,
    expected_logits,
    width,
    real,
    peak,
    uniform,
    lift,
    SOFTCAP: tl.constexpr,
    MEASURE: tl.constexpr,
    OVERWRITE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program handles one row. All arithmetic is fp32, whatever the type of the logits."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    target = tl.load(columns_of_targets + row)
    if MEASURE:
        largest = tl.full([], -1e30, tl.float32)
        exponentials = tl.zeros([], tl.float32)
        expected = tl.zeros([], tl.float32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, columns < width, other=0.0).to(tl.float32)
            if SOFTCAP > 0:
                x = SOFTCAP * _tanh(x / SOFTCAP)
            shares = tl.where(columns == target, peak + uniform, uniform).to(tl.float32)
            expected += tl.sum(tl.where((columns < real) & (shares > 0), x * shares, 0.0))
            x = tl.where(columns < real, x, -1e30)
            larger = tl.maximum(largest, tl.max(x))
            exponentials = exponentials * tl.exp(largest - larger) + tl.sum(tl.exp(x - larger))
            largest = larger
        log_sum = largest + tl.log(exponentials)
        tl.store(log_sums + row, log_sum)
        tl.store(expected_logits + row, expected)
    else:
        log_sum = tl.load(log_sums + row)
    if OVERWRITE:
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, columns < width, other=0.0).to(tl.float32)
            if SOFTCAP > 0:
                squashed = _tanh(x / SOFTCAP)
                x = SOFTCAP * squashed
            grad = tl.exp(x - log_sum) - tl.where(columns == target, peak + uniform, uniform)
            if SOFTCAP > 0:
                grad *= 1 - squashed * squashed
            grad = tl.where(columns < real, grad * lift, 0.0)
            tl.store(logits + columns, grad.to(logits.dtype.element_ty), columns < width)


def launch_options(width: int) -> dict[str, int]:
    block = min(_WIDEST_BLOCK, triton.next_power_of_2(width))
    return {"BLOCK": block, "num_warps": max(4, block // _COLUMNS_PER_WARP)}


def cross_entropy_rows(
    logits: Tensor,
    target_columns: Tensor,
    real: int,
    peak: float,
    uniform: float,
    lift: float,
    softcap: float = 0.0,
    *,
    log_sums: Tensor | None = None,
    overwrite: bool,
) -> tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp and its expected logit under the smoothed target, over the first `real` columns.

    With `overwrite`, the logits [rows, width] become `lift` times their gradient. If `log_sums` are given, such as
    those of the whole vocabulary, it uses them and computes none.
    """
    rows, width = logits.shape
    measure = log_sums is None
    expected = logits.new_empty(rows, dtype=torch.float32)
    log_sums = torch.empty_like(expected) if log_sums is None else log_sums.contiguous()
    cross_entropy_kernel[(rows,)](
        logits,
        target_columns.contiguous(),
        log_sums,
        expected,
        width,
        real,
        float(peak),
        float(uniform),
        float(lift),
        SOFTCAP=float(softcap),
        MEASURE=measure,
        OVERWRITE=overwrite,
        **launch_options(width),
    )
    return log_sums, expected
