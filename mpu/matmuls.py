"""The one matmul of the linear layers and the loss. Half precision, fp8 and gradient accumulation meet here."""

import torch
from torch import Tensor

from mpu.cpu_matmul import NATIVE_TYPES, cpu_accumulate, cpu_matmul
from mpu.fast_paths import FUSED_ACCUMULATION
from mpu.fp8 import scaled_matmul


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    scales: tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    add_to: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b + bias` for two matrices. It is not meant to be differentiated.

    Under autocast, cast the operands to its type first.

    scales: those of `a` and `b`, if they are fp8.
    out_dtype: by default that of `a`. With fp32, the result of half operands is never rounded to their type.
    add_to: a tensor to which the result is added in place, such as an fp32 gradient. It is returned.
    out: a tensor into which the result is written. It is returned.
    """
    # Autocast would narrow what the CPU has widened. The compiler would leave it off for the rest of the graph.
    if a.is_cpu and torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling():
        with torch.autocast("cpu", enabled=False):
            return matmul(a, b, bias=bias, scales=scales, out_dtype=out_dtype, add_to=add_to, out=out)
    if out is not None:
        is_plain = bias is None and scales is None and a.dtype == out.dtype
        if is_plain and (not a.is_cpu or a.dtype in NATIVE_TYPES):
            return torch.mm(a, b, out=out)
        return out.copy_(_multiply(a, b, bias, scales, out.dtype))
    if add_to is None:
        return _multiply(a, b, bias, scales, out_dtype or a.dtype)
    if scales is not None or bias is not None:
        add_to.add_(_multiply(a, b, bias, scales, add_to.dtype))
    elif a.is_cpu:
        cpu_accumulate(add_to, a, b)
    else:
        _gpu_accumulate(add_to, a, b)
    return add_to


def _multiply(
    a: Tensor, b: Tensor, bias: Tensor | None, scales: tuple[Tensor, Tensor] | None, out_dtype: torch.dtype
) -> Tensor:
    if scales is not None:
        result = scaled_matmul(a, b, scales, out_dtype)
    elif a.is_cpu:
        return cpu_matmul(a, b, bias, out_dtype)
    elif a.dtype == out_dtype:
        return a.mm(b) if bias is None else torch.addmm(bias, a, b)
    else:
        result = torch.mm(a, b, out_dtype=out_dtype)
    return result if bias is None else result + bias


def _gpu_accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    """cuBLAS adds to `total` in the matmul's epilogue, so the product is never stored on its own."""

    def fused() -> Tensor:
        if a.dtype == total.dtype:
            return total.addmm_(a, b)
        return torch.addmm(total, a, b, out_dtype=total.dtype, out=total)

    def reference() -> Tensor:
        return total.add_(a.mm(b))

    if 1 in total.shape:  # torch would hand a single row to cuBLASLt as a bias, which may not be the output.
        total.add_(_multiply(a, b, None, None, total.dtype))
    else:
        FUSED_ACCUMULATION.run(fused, reference)
