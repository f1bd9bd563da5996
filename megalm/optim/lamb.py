"""LAMB (You et al. 2020): AdamW's direction, scaled for each matrix to the size of its weights."""

from typing import Any

import torch
from torch import Tensor

from megalm.optim.base import Group, ShardAwareOptimizer, adam_direction, adam_state, advance_adam


class Lamb(ShardAwareOptimizer):
    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        return adam_state(parameter)

    def _update(self) -> None:
        squares = {}
        for parameter, grad, state, group in self._trained():
            advance_adam(grad, state, group)
            direction = adam_direction(parameter, state, group)
            if parameter.dim() > 1:
                squares[parameter] = torch.stack(
                    [self._squares(parameter, x) for x in (parameter, direction)]
                )
            else:
                parameter.sub_(direction, alpha=group["lr"])
        self._sum_over_parts(squares.items())
        for parameter, _, state, group in self._trained():
            if parameter in squares:
                weight, step = squares[parameter].sqrt()
                trusts = torch.where((weight > 0) & (step > 0), weight / step, 1)
                direction = adam_direction(parameter, state, group)  # Again, so as not to hold them all.
                for box, trust in zip(self._local_shards[parameter].boxes, trusts, strict=True):
                    box.of_local(parameter).addcmul_(box.of_local(direction), trust, value=-group["lr"])
