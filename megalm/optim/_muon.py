"""Muon (Jordan et al. 2024): Nesterov momentum, made nearly orthogonal. AdamW takes what is no hidden matrix."""

import math
from typing import Any

import torch
from torch import Tensor

from megalm.optim._base import Group, ShardAwareOptimizer, adam_direction, adam_state, advance_adam

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # Steps are scaled to AdamW's usual size, so that one rate serves both (Liu et al. 2025).


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix with its singular values moved near to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.t(), dtype).t()
    a, b, c = _NEWTON_SCHULZ
    x = (matrix / matrix.square().sum().sqrt().clamp(min=1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.t()
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(ShardAwareOptimizer):
    """For groups with `hidden` set. The ranks that share a matrix each orthogonalize the whole of it."""

    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["hidden"] else adam_state(parameter)

    def _update(self) -> None:
        for parameter, grad, state, group in self._trained():
            if not group["hidden"]:
                advance_adam(grad, state, group)
                parameter.sub_(adam_direction(parameter, state, group), alpha=group["lr"])
                continue
            ahead = grad.lerp(state["momentum_buffer"].lerp_(grad, 1 - group["momentum"]), group["momentum"])
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            for box in self._holdings[parameter].boxes:
                whole = ahead.new_zeros(box.shape)
                box.of_whole(whole).copy_(box.of_local(ahead))
                self._sum_over_parts([(parameter, whole)])
                if 0 not in box.size:
                    rate = group["lr"] * _ADAMW_RMS * math.sqrt(max(box.shape))
                    direction = orthogonalize(whole, getattr(torch, group["dtype"]))
                    box.of_local(parameter).sub_(box.of_whole(direction), alpha=rate)
