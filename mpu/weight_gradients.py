"""Where a layer's weight gradient goes: straight into the weight's `main_grad`, now or later.

`main_grad` is an attribute that `fp16.GradientBuckets` puts on a parameter while it accumulates: an fp32 view of a
bucket. A layer that finds one adds to it, and gives autograd no gradient for that weight. A layer that finds none,
as under FSDP, DeepSpeed or `torch.autograd.grad`, returns an ordinary gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from mpu.matmuls import matmul

_deferred: list[Callable[[], Tensor]] | None = None  # Not thread-local: a GPU's backward has its own thread.


def main_grad_of(weight: Tensor) -> Tensor | None:
    """The buffer that takes this weight's gradient in the present forward pass, if there is one."""
    return getattr(weight, "main_grad", None) if torch.is_grad_enabled() else None


@contextmanager
def defer_weight_gradients() -> Iterator[list[Callable[[], Tensor]]]:
    """Make backward passes compute only the input gradients of linear layers, as a zero-bubble pipeline needs.

    It yields a list, to which each layer whose weight has a `main_grad` appends a function. Call each function
    once, at any later time, to add that weight gradient.
    """
    global _deferred
    outer, _deferred = _deferred, []
    try:
        yield _deferred
    finally:
        _deferred = outer


def weight_gradients_are_deferred() -> bool:
    """Whether a `main_grad` may still be incomplete after its weight's backward pass."""
    return _deferred is not None


def add_weight_gradient(
    main_grad: Tensor, grad_t: Tensor, x: Tensor, scales: tuple[Tensor, Tensor] | None, *, borrowed: bool
) -> None:
    """`main_grad += grad_t @ x`. Compiled code reuses its buffers, so operands that are `borrowed` cannot be kept."""
    # Compiled code saves `main_grad` for backward. An alias with its own version counter lets one micro-batch add
    # to it while a pipeline has others in flight.
    total = main_grad.data
    if _deferred is None:
        matmul(grad_t, x, scales=scales, add_to=total)
        return
    if borrowed:
        grad_t, x = grad_t.clone(), x.clone()
        scales = scales and (scales[0].clone(), scales[1].clone())
    _deferred.append(partial(matmul, grad_t.detach(), x.detach(), scales=scales, add_to=total))
