"""Where a layer's weight gradient goes: straight into the weight's `main_grad`, now or later.

`main_grad` is an attribute that `fp16.GradientBuckets` puts on a parameter while it accumulates: an fp32 view of a
bucket. A layer that finds one adds to it, and gives autograd no gradient for that weight. A layer that finds none,
as under FSDP, DeepSpeed or `torch.autograd.grad`, returns an ordinary gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mpu.matmuls import matmul


class DeferredGradient(NamedTuple):
    """A weight gradient that is yet to be computed. Calling `add` once adds it to `main_grad`."""

    main_grad: Tensor
    add: Callable[[], Tensor]


_deferred: list[DeferredGradient] | None = None  # Not thread-local: a GPU's backward has its own thread.


def main_grad_of(weight: Tensor) -> Tensor | None:
    """The buffer that takes this weight's gradient in the present forward pass, if there is one."""
    return getattr(weight, "main_grad", None) if torch.is_grad_enabled() else None


@contextmanager
def defer_weight_gradients() -> Iterator[list[DeferredGradient]]:
    """Make backward passes compute only the input gradients of linear layers, as a zero-bubble pipeline needs.

    It yields a list, to which each layer whose weight has a `main_grad` appends its weight gradient. Each may be
    added at any later time.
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


def add_now_or_later(
    add: Callable[..., Tensor], main_grad: Tensor, *operands: Tensor, borrowed: bool
) -> None:
    """Call `add(main_grad, *operands)`, or defer that.

    Compiled code reuses its buffers, so `borrowed` operands are copied before they are kept.
    """
    # Compiled code saves `main_grad` for backward. An alias with its own version counter lets one micro-batch add
    # to it while a pipeline has others in flight.
    total = main_grad.data
    if _deferred is None:
        add(total, *operands)
    else:
        kept = [x.detach().clone() if borrowed else x.detach() for x in operands]
        _deferred.append(DeferredGradient(total, partial(add, total, *kept)))


def add_weight_gradient(
    main_grad: Tensor, grad_t: Tensor, x: Tensor, scales: tuple[Tensor, Tensor] | None, *, borrowed: bool
) -> None:
    """`main_grad += grad_t @ x`."""

    def add(total: Tensor, grad_t: Tensor, x: Tensor, *scales: Tensor) -> Tensor:
        return matmul(grad_t, x, scales=(scales[0], scales[1]) if scales else None, add_to=total)

    add_now_or_later(add, main_grad, grad_t, x, *(scales or ()), borrowed=borrowed)
