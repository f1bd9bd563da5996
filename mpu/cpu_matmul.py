"""The CPU's kernels for `matmul`.

torch gives fp32 matmuls on a CPU to MKL. On AMD's processors oneDNN, which also ships with torch, is faster at
computing logits, and with AVX-512 at any large matmul. The choice depends on shapes alone and never on timing, so
that a run repeats bit for bit.
"""

import math
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

_FEW_ROWS = 64
_LARGE_WEIGHT = 2**17
_HUGE_WEIGHT = 2**24
_SLAB = 2**18
_LOGITS_PER_FEATURE = 64  # A layer with so many outputs for each input is taken for an output head.


def _processor_facts() -> set[str]:
    """The words that Linux lists for the first core, among them its maker and its instruction sets."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as facts:
        return set(facts.read(8192).split())
    return set()


_FACTS = _processor_facts()
_HAS_ONEDNN_ON_AMD = "AuthenticAMD" in _FACTS and torch.backends.mkldnn.is_available()
# On Intel's processors, MKL has a threaded kernel for up to three rows, which is twice as fast as ours.
_FEWEST_ROWS_TO_SPLIT = 4 if "GenuineIntel" in _FACTS else 1
NATIVE_TYPES = {
    torch.float64,
    torch.float32,
    *([torch.bfloat16] if _FACTS & {"avx512_bf16", "amx_bf16", "bf16"} else []),
    *([torch.float16] if _FACTS & {"avx512_fp16", "amx_fp16", "asimdhp"} else []),
}


def _onednn_beats_mkl(at_logits: bool) -> bool:
    return _HAS_ONEDNN_ON_AMD and (at_logits or torch.backends.cpu.get_cpu_capability() == "AVX512")


def _is_large(weight: Tensor) -> bool:
    is_large = weight.numel() >= _LARGE_WEIGHT
    return is_large and weight.dtype == torch.float32 and not torch.compiler.is_compiling()


def _suits_onednn(tokens: int, weight: Tensor, at_logits: bool = False) -> bool:
    # oneDNN builds and keeps a kernel for each shape, so batches of ever new sizes are left to MKL. With gaps in
    # the weight, it falls back to a kernel that is a thousand times slower.
    return (
        _is_large(weight)
        and tokens > _FEW_ROWS
        and tokens % _FEW_ROWS == 0
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and _onednn_beats_mkl(at_logits)
    )


def beats_torch(weight: Tensor) -> bool:
    """Whether these kernels may be faster than `F.linear` for a layer with this weight."""
    return weight.is_cpu and (weight.dtype not in NATIVE_TYPES or _is_large(weight))


def cpu_matmul(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """`a @ b + bias`. A half type is widened if the processor lacks it, or if the result must not be rounded."""
    # For one row, torch's own half kernel is bound by memory on any processor.
    if a.dtype == out_dtype and (a.dtype in NATIVE_TYPES or len(a) == 1):
        return _multiply(a, b, bias)
    a, bias = a.float(), None if bias is None else bias.float()
    if len(a) > _FEW_ROWS or b.numel() <= _SLAB:
        result = _multiply(a, b.float(), bias)
    else:  # A decoding step is bound by reading the weight, so widen a slab at a time, within the cache.
        result = torch.cat([a.mm(slab.float()) for slab in b.split(max(1, _SLAB // len(b)), 1)], 1)
        result = result if bias is None else result + bias
    return result if result.dtype == out_dtype else result.to(out_dtype)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and not a.is_contiguous() and _suits_onednn_for_gradient(a, b):
        return _onednn_weight_gradient(a, b)
    if _is_large(b):
        (tokens, inputs), outputs, weight = a.shape, b.shape[1], b.t()
        is_forward = weight.is_contiguous()  # The input's gradient reads the weight transposed.
        at_logits = is_forward and outputs >= _LOGITS_PER_FEATURE * inputs
        fits = a.is_contiguous() and (is_forward or weight.numel() < _HUGE_WEIGHT)
        if fits and _suits_onednn(tokens, weight, at_logits):
            return torch.ops.mkldnn._linear_pointwise(a, weight, bias, "none", [], "")
        if is_forward and _FEWEST_ROWS_TO_SPLIT <= tokens <= _FEW_ROWS:
            return _multiply_few_rows(a, weight, bias)
    return a.mm(b) if bias is None else torch.addmm(bias, a, b)


def _multiply_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL uses the threads poorly for the few rows of a decoding step, so split the weight between them."""
    outputs, inputs = weight.shape
    blocks = math.gcd(outputs, torch.get_num_threads())
    y = torch.bmm(weight.reshape(blocks, -1, inputs), x.t().expand(blocks, -1, -1)).view(outputs, -1).t()
    y = y.clone(memory_format=torch.contiguous_format)
    return y if bias is None else y.add_(bias)


def cpu_accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, where `total` is a weight's gradient [outputs, inputs]."""
    if a.dtype != total.dtype and a.dtype in NATIVE_TYPES:
        # The CPU has no kernel that mixes types. Rounding each term once is several times faster than widening,
        # and the sum over the micro-batches still has fp32's accuracy.
        total.add_(a.mm(b))
        return
    if a.dtype != total.dtype:
        a, b = a.to(total.dtype), b.to(total.dtype)
    if _suits_onednn_for_gradient(a, b):
        total.add_(_onednn_weight_gradient(a, b))
    else:
        total.addmm_(a, b)


def _suits_onednn_for_gradient(grad_t: Tensor, x: Tensor) -> bool:
    (outputs, tokens), inputs = grad_t.shape, x.shape[1]
    return (
        not torch.compiler.is_compiling()
        and outputs * inputs >= _LARGE_WEIGHT
        and _onednn_beats_mkl(at_logits=False)
        # It cannot add in place, and an output head's gradient is too large for a second copy.
        and outputs < _LOGITS_PER_FEATURE * inputs
        and _suits_onednn(tokens, torch.empty(outputs, inputs, dtype=x.dtype, device="meta"))
    )


def _onednn_weight_gradient(grad_t: Tensor, x: Tensor) -> Tensor:
    copies = grad_t.t().contiguous().to_mkldnn(), x.contiguous().to_mkldnn()
    weight_like = x.new_empty(len(grad_t), x.shape[1])
    return torch.ops.aten.mkldnn_linear_backward_weights(*copies, weight_like, False)[0]
