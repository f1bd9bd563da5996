"""fp8 operands for `matmul`: dynamic scales, and the layouts that cuBLAS requires."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mpu.mappings import largest_in_model_parallel_region

# Activations and weights need e4m3's precision, and gradients need e5m2's range.
FORWARD_TYPE, GRADIENT_TYPE = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16
_SMALLEST_MAXIMUM = 1e-12


def quantize(x: Tensor, dtype: torch.dtype, *, is_shard: bool = False) -> tuple[Tensor, Tensor]:
    """`x` in fp8, and the fp32 scale that restores it. One scale serves the whole tensor.

    The scale is a power of two, so it moves the exponents and leaves the rounding alone. An element is then
    rounded alike in any shard or micro-batch, unless it is so far below the largest that it underflows.
    With `is_shard`, all tensor ranks take the same scale.
    """
    largest = x.abs().amax().float().clamp(min=_SMALLEST_MAXIMUM)
    if is_shard:
        largest = largest_in_model_parallel_region(largest)
    exponent = (torch.finfo(dtype).max / largest).log2().floor()
    return (x * exponent.exp2()).to(dtype), (-exponent).exp2()


def row_major(matrix: Tensor) -> Tensor:
    """The layout of a matmul's first operand, padded with zeros to a multiple of 16 columns."""
    return _padded(matrix, 0, -matrix.shape[1] % _MULTIPLE).contiguous()


def column_major(matrix: Tensor) -> Tensor:
    """The layout of the second operand, padded with zeros to a multiple of 16 on both axes."""
    return _padded(matrix, -matrix.shape[0] % _MULTIPLE, -matrix.shape[1] % _MULTIPLE).t().contiguous().t()


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if not (rows or columns):
        return matrix
    return F.pad(matrix.view(torch.uint8), (0, columns, 0, rows)).view(matrix.dtype)


def scaled_matmul(a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor], out_dtype: torch.dtype) -> Tensor:
    """`a @ b` times both scales. Operands that already have the right layout are not copied."""
    # The fast accumulator rounds its partial sums, which the forward pass tolerates and gradients do not.
    is_forward = a.dtype == FORWARD_TYPE
    result = torch._scaled_mm(
        row_major(a), column_major(b), *scales, out_dtype=out_dtype, use_fast_accum=is_forward
    )
    return result if result.shape[1] == b.shape[1] else result[:, : b.shape[1]].clone()
