"""A linear layer with one weight matrix for each group of consecutive rows, as the experts of an MoE need."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpu.fast_paths import GROUPED_MATMUL
from mpu.matmuls import matmul
from mpu.tensors import matmul_dtype
from mpu.weight_gradients import add_now_or_later, main_grad_of

_ALIGNMENT = 8  # The kernel reads rows of bf16 that are multiples of 16 bytes.


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, *widths: int) -> bool:
    """Whether torch has a kernel that reads the group sizes on the device. Without it, the host must wait for them."""
    if dtype != torch.bfloat16 or any(width % _ALIGNMENT for width in widths):
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] in (9, 10)
    return device.type == "meta"


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor, *, transposed: bool = False) -> Tensor:
    """Multiply each group of the rows of `x` [rows, inputs] by its own matrix, and return [rows, outputs].

    ends: int32 [groups], the row at which each group ends. The last is the number of rows.
    weight: the groups' matrices one below the other, each [outputs, inputs] or, if `transposed`, [inputs, outputs].
        Its gradient is added to its `main_grad`, if it has one.
    """
    dtype = matmul_dtype(x)
    x, weight = x.to(dtype), weight.to(dtype)
    # With no input gradient to return, the compiler would drop the backward operator.
    main_grad = None if torch.compiler.is_compiling() and not x.requires_grad else main_grad_of(weight)
    return _GroupedLinear.apply(x.contiguous(), weight, main_grad, ends, transposed)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, main_grad: Tensor | None, ends: Tensor, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, main_grad, ends)
        ctx.transposed = transposed
        return (_multiply_operator if torch.compiler.is_compiling() else _multiply)(
            x, weight, ends, transposed
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, main_grad, ends = ctx.saved_tensors
        for_weight, compiled = ctx.needs_input_grad[1], torch.compiler.is_compiling()
        grad_x, grad_weight = (_gradients_operator if compiled else _gradients)(
            grad.contiguous(), x, weight, main_grad, ends, ctx.transposed, for_weight, compiled
        )
        return grad_x, grad_weight if for_weight and main_grad is None else None, None, None, None


def _groups(ends: Tensor) -> list[tuple[int, slice]]:
    """The number and the rows of each group that is not empty."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return [(number, slice(start, stop)) for number, (start, stop) in bounds if start < stop]


def _multiply(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    matrices = weight.unflatten(0, (len(ends), -1))
    matrices = matrices if transposed else matrices.mT  # [groups, inputs, outputs]

    def one_by_one() -> Tensor:
        y = x.new_empty(len(x), matrices.shape[2])
        for number, rows in _groups(ends):
            matmul(x[rows], matrices[number], out=y[rows])
        return y

    if not (len(x) and has_grouped_kernel(x.device, x.dtype, *matrices.shape[1:])):
        return one_by_one()
    return GROUPED_MATMUL.run(lambda: F.grouped_mm(x, matrices, offs=ends), one_by_one)


def _add_products(total: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Add each group's `left.T @ right` to its matrix in `total`."""
    matrices = total.unflatten(0, (len(ends), -1))

    def one_by_one() -> None:
        for number, rows in _groups(ends):
            matmul(left[rows].t(), right[rows], add_to=matrices[number])

    def at_once() -> None:
        products = F.grouped_mm(left.t(), right, offs=ends)  # It cannot write fp32.
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0  # The kernel may leave those unwritten.
        matrices.add_(products.masked_fill_(is_empty.view(-1, 1, 1), 0))

    if len(left) and has_grouped_kernel(left.device, left.dtype, *matrices.shape[1:]):
        GROUPED_MATMUL.run(at_once, one_by_one)
    else:
        one_by_one()
    return total


def _gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    main_grad: Tensor | None,
    ends: Tensor,
    transposed: bool,
    for_weight: bool,
    compiled: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and the weight. The second is empty if it is unwanted, or went to `main_grad`."""
    grad_x = _multiply(grad, weight, ends, not transposed)
    operands = (x, grad, ends) if transposed else (grad, x, ends)
    if for_weight and main_grad is None:
        return grad_x, _add_products(torch.zeros_like(weight), *operands)
    if for_weight and main_grad is not None:
        add_now_or_later(_add_products, main_grad, *operands, borrowed=compiled)
    return grad_x, grad.new_empty(0)


# As for the plain linear layer, torch.compile gets opaque operators.
_multiply_operator = torch.library.custom_op("mpu::grouped_matmul", _multiply, mutates_args=())
_gradients_operator = torch.library.custom_op("mpu::grouped_gradients", _gradients, mutates_args=())


@_multiply_operator.register_fake
def _(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1] if transposed else weight.shape[0] // ends.shape[0])


@_gradients_operator.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    main_grad: Tensor | None,
    ends: Tensor,
    transposed: bool,
    for_weight: bool,
    compiled: bool,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(weight.shape if for_weight and main_grad is None else 0)
