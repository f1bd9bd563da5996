"""Counting a GPU's operator calls and memory traffic on the meta device, where tensors have shapes and no values."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ATTENTION = {"_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"}
MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm", *_ATTENTION}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "set_"}
# These do not read their first argument.
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_TAKE_ONLY_A_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
# These touch only the rows of their first argument that an index names.
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"index_add_", "index_put_", "_index_put_impl_", "index_copy_", "scatter_", "scatter_add_"}


def size_of(values: Any) -> int:
    """The bytes of the device's tensors in `values`. A broadcast dimension is read once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in _on_device(values)
    )


def _on_device(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


def _bytes_moved(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    name, parameters = operator.overloadpacket.__name__, operator._schema.arguments
    if name in _GATHERS:
        return size_of(args[1:]) + 2 * size_of(result)
    if (
        name in _SCATTERS
    ):  # It reads the indices and the source, and reads and writes as many of its own elements.
        return size_of(args[1:]) + 2 * _on_device(args)[-1].numel() * args[0].element_size()
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [own.name for own in parameters if own.alias_info and own.alias_info.is_write]
    if name.startswith("_fused_adam") and given.get("grad_scale") is None:
        written.remove("grads")  # It stores the gradients only if it has scaled them.
    unread = {own.name for own in parameters if own.is_out}
    if name in _OVERWRITES | _TAKE_ONLY_A_SHAPE:
        unread.add(parameters[0].name)
    reads = size_of([value for key, value in given.items() if key not in unread])
    return reads + size_of([given.get(key) for key in written] if written else result)


class Traffic(TorchDispatchMode):
    """By operator: the calls that would launch a kernel, and the bytes that they read and write outside matmuls.

    Attention is counted among the matmuls. Views, allocations and work on the host count for nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def record(self, name: str, moved: int) -> None:
        self.calls[name] += 1
        self.bytes[name] += moved

    def clear(self) -> None:
        self.calls.clear()
        self.bytes.clear()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace not in ("aten", "prims", "profiler") and _on_device(args):
            # A custom operator counts as the operators that it calls.
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = operator(*args, **kwargs)
        is_free = operator.is_view or name in ALLOCATIONS | UNMARKED_VIEWS
        if not is_free and _on_device((args, result)):
            self.record(name, 0 if name in MATMULS else _bytes_moved(operator, args, kwargs, result))
        return result


class LossKernel:
    """In place of a Triton loss kernel, launched as `kernel[grid](logits, ...)`. It reads twice and writes once."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda logits, *_, **__: self._traffic.record("Triton loss kernel", 3 * size_of(logits))


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """On CUDA, RMSNorm is one operator in each direction. The meta device would run its formula."""

    @staticmethod
    def forward(ctx: Any, traffic: Traffic, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.traffic = traffic
        ctx.save_for_backward(x, weight)
        traffic.record("_fused_rms_norm", size_of([x, weight, x]))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.traffic.record("_fused_rms_norm_backward", size_of([grad, x, weight, x, weight]))
        return None, torch.empty_like(x), None if weight is None else torch.empty_like(weight)


@contextmanager
def cuda_operators(traffic: Traffic) -> Iterator[None]:
    """Make the meta device call the fused and multi-tensor operators that CUDA would."""

    def rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        if torch.compiler.is_compiling() or (weight is not None and weight.dtype != x.dtype):
            return torch.rms_norm(x, shape, weight, eps)
        return _FusedRmsNorm.apply(traffic, x, weight)

    stand_ins = {
        "torch.nn.functional.rms_norm": rms_norm,
        "torch.nn.functional.scaled_dot_product_attention": _flash_attention,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_, **__: None,
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: ["meta"],
    }
    with ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(target, stand_in))
        yield
