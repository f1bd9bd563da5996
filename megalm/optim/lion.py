"""Lion (Chen et al. 2023): a step of fixed size, along the sign of the momentum."""

from typing import Any

import torch
from torch import Tensor

from megalm.optim.base import Group, ShardAwareOptimizer


class Lion(ShardAwareOptimizer):
    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        return {"exp_avg": torch.zeros_like(parameter)}

    def _update(self) -> None:
        for parameter, grad, state, group in self._trained():
            direction = state["exp_avg"].lerp(grad, 1 - group["betas"][0]).sign_()
            parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
            state["exp_avg"].lerp_(grad, 1 - group["betas"][1])
