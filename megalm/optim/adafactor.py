"""Adafactor (Shazeer and Stern 2018), by the formulas and defaults of `torch.optim.Adafactor`."""

import math
from typing import Any

import torch
from torch import Tensor

from megalm.optim.base import Group, ShardAwareOptimizer
from mpu import Box

_DECAY_POWER = -0.8
_TINY = torch.finfo(torch.float32).eps
_SMALLEST_SCALE = 1e-3


def _span(box: Box, axis: int) -> slice:
    return slice(box.offset[axis], box.offset[axis] + box.size[axis])


class Adafactor(ShardAwareOptimizer):
    """Every rank keeps the row and column statistics of the whole matrix, which are small."""

    def first_state(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        step = torch.zeros((), device="cpu")
        if parameter.dim() != 2:
            return {"step": step, "variance": torch.zeros_like(parameter)}
        boxes = self._local_shards[parameter].boxes
        rows, columns = ([parameter.new_zeros(box.shape[axis]) for box in boxes] for axis in (0, 1))
        return {"step": step, "row_var": rows, "col_var": columns}

    def _update(self) -> None:
        self._advance_variances()
        squares = {
            p: torch.stack([self._squares(p, x) for x in (p, self._direction(p, grad, state))])
            for p, grad, state, _ in self._trained()
        }
        self._sum_over_parts(squares.items())
        for parameter, grad, state, group in self._trained():
            rate = min(group["lr"], state["step"].item() ** -0.5)
            direction = self._direction(parameter, grad, state)  # Again, so as not to hold them all.
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            for box, sums in zip(self._local_shards[parameter].boxes, squares[parameter].t(), strict=True):
                weight_rms, direction_rms = (sums / math.prod(box.shape)).sqrt()
                scale = weight_rms.clamp(min=_SMALLEST_SCALE) / direction_rms.clamp(min=1)
                box.of_local(parameter).addcmul_(box.of_local(direction), scale, value=-rate)

    def _advance_variances(self) -> None:
        updates = []
        for parameter, grad, state, _ in self._trained():
            state["step"] += 1
            weight = state["step"].item() ** _DECAY_POWER
            if "variance" in state:
                state["variance"].lerp_(grad.square(), weight)
                continue
            for number, box in enumerate(self._local_shards[parameter].boxes):
                squared = box.of_local(grad).square()
                for axis, kept in enumerate((state["row_var"][number], state["col_var"][number])):
                    means = torch.zeros_like(kept)
                    means[_span(box, axis)] = squared.sum(1 - axis) / box.shape[1 - axis]
                    updates.append((parameter, means, kept, weight))
        self._sum_over_parts((parameter, means) for parameter, means, _, _ in updates)
        for _, means, kept, weight in updates:
            kept.lerp_(means, weight)

    def _direction(self, parameter: Tensor, grad: Tensor, state: dict[str, Any]) -> Tensor:
        if "variance" in state:
            variance = state["variance"].clone()
        else:
            variance = torch.ones_like(grad)
            boxes = self._local_shards[parameter].boxes
            for box, rows, columns in zip(boxes, state["row_var"], state["col_var"], strict=True):
                shares = rows[_span(box, 0)] / rows.mean().clamp(min=_TINY)
                box.of_local(variance).copy_(torch.outer(shares, columns[_span(box, 1)]))
        return variance.clamp_(min=_TINY**2).rsqrt_().mul_(grad)
