"""The matrix products of a linear layer, each by the fastest kernel that torch has for it.

torch gives fp32 products on a CPU to MKL. On AMD's processors, oneDNN, which torch carries too, is faster at making
logits, and with AVX-512 at any large product. The choice goes by shapes alone, never by timing, so that a run repeats
bit for bit.
"""

import functools
import math
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mpu._tensors import product_dtype

_FEW_ROWS = 64
_LARGE_WEIGHT = 2**17
_HUGE_WEIGHT = 2**24
_LOGITS_A_FEATURE = 64


@functools.cache
def _has_onednn_on_amd() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as facts:
        return "AuthenticAMD" in facts.read(256) and torch.backends.mkldnn.is_available()
    return False


def _onednn_beats_mkl(at_logits: bool) -> bool:
    return _has_onednn_on_amd() and (at_logits or torch.backends.cpu.get_cpu_capability() == "AVX512")


def _is_large_on_cpu(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and weight.numel() >= _LARGE_WEIGHT
        and product_dtype(x) == weight.dtype == torch.float32
    )


def suits_onednn(x: Tensor, weight: Tensor, at_logits: bool = False) -> bool:
    # It builds and keeps a kernel for each shape, so batches of ever new sizes are left to MKL. With gaps in the
    # weight, it falls back to a kernel that is a thousand times slower.
    return (
        _is_large_on_cpu(x, weight)
        and (rows := math.prod(x.shape[:-1])) > _FEW_ROWS
        and rows % _FEW_ROWS == 0
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and _onednn_beats_mkl(at_logits)
    )


def output_of(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, where no gradient is wanted."""
    outputs, inputs = weight.shape
    if suits_onednn(x, weight, at_logits=outputs >= _LOGITS_A_FEATURE * inputs):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if not _is_large_on_cpu(x, weight) or math.prod(x.shape[:-1]) > _FEW_ROWS:
        return F.linear(x, weight, bias)
    # MKL gives the few rows of a decoding step to one thread.
    blocks = math.gcd(outputs, torch.get_num_threads())
    columns = x.reshape(-1, inputs).t().expand(blocks, -1, -1)
    y = torch.bmm(weight.reshape(blocks, -1, inputs), columns).view(outputs, -1).t().contiguous()
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], outputs)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight`."""
    if suits_onednn(grad, weight) and weight.numel() < _HUGE_WEIGHT:
        return output_of(grad, weight.t())
    return grad.matmul(weight)


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`grad.T @ x`, of matrices."""
    if suits_onednn(x, weight):
        copies = grad.contiguous().to_mkldnn(), x.contiguous().to_mkldnn()
        return torch.ops.aten.mkldnn_linear_backward_weights(*copies, weight, False)[0]
    return grad.t().mm(x)
