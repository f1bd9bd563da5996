"""Muon (Jordan et al. 2024): Nesterov momentum, made nearly orthogonal. AdamW takes what is no hidden matrix."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megalm.optim._base import Group, ShardAwareOptimizer, adam_state
from mpu import Box

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_BATCH_ELEMENTS = 2**22  # Small matrices of one shape are worked on together.
_ADAMW_RMS = 0.2  # Steps are scaled to AdamW's usual size, so that one rate serves both (Liu et al. 2025).


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each of [count, rows, columns], with its singular values moved near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ
    x = (matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(ShardAwareOptimizer):
    """For groups with `hidden` set. The ranks that share a matrix each orthogonalize the whole of it."""

    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        return (
            {"momentum_buffer": torch.zeros_like(parameter)}
            if group["hidden"]
            else adam_state(parameter, parameter.device)
        )

    def _update(self) -> None:
        trained = list(self._trained())
        for group in self.param_groups:
            own = [(parameter, grad, state) for parameter, grad, state, its in trained if its is group]
            if own:
                (self._update_matrices if group["hidden"] else _adamw)(
                    group, *map(list, zip(*own, strict=True))
                )

    def _update_matrices(
        self, group: Group, parameters: list[Tensor], grads: list[Tensor], states: list[dict[str, Any]]
    ) -> None:
        torch._foreach_lerp_([state["momentum_buffer"] for state in states], grads, 1 - group["momentum"])
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        # The copies of a matrix must be in batches of one size on all ranks, or their last bits could part.
        alike = defaultdict(list)
        for parameter in parameters:
            holding = self._holdings[parameter]
            for box in holding.boxes:
                alike[box.shape, holding.groups, holding.copied_over].append((parameter, box))
        for (shape, *_), parts in alike.items():
            count = max(1, _BATCH_ELEMENTS // math.prod(shape))
            for start in range(0, len(parts), count):
                self._step_together(group, parts[start : start + count])

    def _step_together(self, group: Group, parts: Sequence[tuple[Tensor, Box]]) -> None:
        first, shape = parts[0][0], parts[0][1].shape
        wholes = first.new_zeros(len(parts), *shape)
        for whole, (parameter, box) in zip(wholes, parts, strict=True):
            assert parameter.grad is not None
            momentum = box.of_local(self.state[parameter]["momentum_buffer"])
            torch.lerp(box.of_local(parameter.grad), momentum, group["momentum"], out=box.of_whole(whole))
        self._sum_over_parts([(first, wholes)])
        rate = group["lr"] * _ADAMW_RMS * math.sqrt(max(shape))
        directions = orthogonalize(wholes, getattr(torch, group["dtype"]))
        for direction, (parameter, box) in zip(directions, parts, strict=True):
            box.of_local(parameter).sub_(box.of_whole(direction), alpha=rate)


def _adamw(group: Group, parameters: list[Tensor], grads: list[Tensor], states: list[dict[str, Any]]) -> None:
    firsts, seconds, steps = ([state[kind] for state in states] for kind in ("exp_avg", "exp_avg_sq", "step"))
    adamw(
        parameters,
        grads,
        firsts,
        seconds,
        [],
        steps,
        fused=True,
        amsgrad=False,
        maximize=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{key: group[key] for key in ("lr", "weight_decay", "eps")},
    )
