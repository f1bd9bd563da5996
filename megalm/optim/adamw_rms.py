"""AdamW whose step for each tensor is multiplied by that tensor's root mean square, as Adafactor's is."""

import math
from typing import Any

from torch import Tensor

from megalm.optim.base import Group, ShardAwareOptimizer, adam_direction, adam_state, advance_adam

_SMALLEST_SCALE = 1e-3


class RmsAdamW(ShardAwareOptimizer):
    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        return adam_state(parameter)

    def _update(self) -> None:
        squares = {parameter: self._squares(parameter, parameter) for parameter, *_ in self._trained()}
        self._sum_over_parts(squares.items())
        for parameter, grad, state, group in self._trained():
            advance_adam(grad, state, group)
            direction = adam_direction(parameter, state, {**group, "weight_decay": 0})
            for box, square in zip(self._local_shards[parameter].boxes, squares[parameter], strict=True):
                scale = (square / math.prod(box.shape)).sqrt().clamp(min=_SMALLEST_SCALE)
                box.of_local(parameter).addcmul_(box.of_local(direction), scale, value=-group["lr"])
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
