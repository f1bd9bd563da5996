"""Muon (Jordan et al. 2024): Nesterov momentum, made nearly orthogonal. AdamW takes what is no hidden matrix."""

import math
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megalm.optim.base import Group, ShardAwareOptimizer, adam_state
from megalm.optim.owners import MatrixOwners
from mpu import Box

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
_ADAMW_RMS = 0.2  # Steps are scaled to AdamW's usual size, so that one rate serves both (Liu et al. 2025).


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each of [count, rows, columns], with its singular values moved near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ
    x = (matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-7)).to(dtype)
    for _ in range(ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(ShardAwareOptimizer):
    """For groups with `hidden` set. Each matrix is orthogonalized once, by one of the ranks that train it."""

    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        if group["hidden"]:
            return {"momentum_buffer": torch.zeros_like(parameter)}
        return adam_state(parameter, parameter.device)

    @cached_property
    def _matrices(self) -> list[tuple[Tensor, Box, Group]]:
        """This rank's part of each hidden matrix. A fused parameter has several."""
        return [
            (parameter, box, group)
            for group in self.param_groups
            if group["hidden"]
            for parameter in group["params"]
            for box in self._local_shards[parameter].boxes
        ]

    @cached_property
    def _owners(self) -> MatrixOwners:
        boxes = [box for _, box, _ in self._matrices]
        copies = [self._local_shards[parameter].copy for parameter, *_ in self._matrices]
        return MatrixOwners(boxes, copies, self.param_groups[0]["params"][0].device)

    def _update(self) -> None:
        trained = list(self._trained())
        for group in self.param_groups:
            if own := [(parameter, grad, state) for parameter, grad, state, its in trained if its is group]:
                parameters, grads, states = map(list, zip(*own, strict=True))
                if group["hidden"]:
                    momenta = [state["momentum_buffer"] for state in states]
                    torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
                    torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                else:
                    _adamw(group, parameters, grads, states)
        dtype = getattr(torch, self.defaults["dtype"])
        for index, direction in self._owners.apply(
            partial(orthogonalize, dtype=dtype), self._nesterov, dtype
        ):
            parameter, box, group = self._matrices[index]
            if parameter.grad is not None:
                box.of_local(parameter).sub_(
                    direction, alpha=group["lr"] * _ADAMW_RMS * math.sqrt(max(box.shape))
                )

    def _nesterov(self, index: int) -> Tensor:
        parameter, box, group = self._matrices[index]
        if parameter.grad is None:
            return parameter.new_zeros(box.size)
        momentum = box.of_local(self.state[parameter]["momentum_buffer"])
        return torch.lerp(box.of_local(parameter.grad), momentum, group["momentum"])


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
