"""A learning rate that rises linearly and then decays."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

_STYLES = ("linear", "cosine", "exponential", "constant")


class _HasGroups(Protocol):
    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


class AnnealingLR:
    """Rises to `start_lr` over `warmup_iter` steps, and decays over the `num_iters` steps after them.

    The cosine and exponential styles end at `decay_ratio` of the peak, and the linear one at
    `linear_ratio`. No style means constant. The first rate is that of step `last_iter + 1`.
    """

    def __init__(
        self,
        optimizer: _HasGroups,
        start_lr: float,
        warmup_iter: float,
        num_iters: int,
        decay_style: str | None = None,
        last_iter: int = -1,
        decay_ratio: float = 0.5,
        *,
        linear_ratio: float = 0.0,
    ) -> None:
        self.decay_style = (decay_style or "constant").lower()
        if self.decay_style not in _STYLES:
            raise ValueError(f"decay_style is {decay_style!r}; use one of {', '.join(_STYLES)}")
        if min(start_lr, warmup_iter, num_iters) < 0 or not (
            0 <= decay_ratio <= 1 and 0 <= linear_ratio <= 1
        ):
            raise ValueError(
                "The rate and the step counts must not be negative, and a ratio lies from 0 to 1"
            )
        self.optimizer = optimizer
        self.start_lr = start_lr
        self.warmup_iter = warmup_iter
        self.decay_iters = num_iters
        self.decay_ratio = decay_ratio
        self.linear_ratio = linear_ratio
        self.step(last_iter + 1)

    def get_lr(self) -> float:
        return self.start_lr * self._multiplier(self.position)

    def _multiplier(self, position: int) -> float:
        if position <= self.warmup_iter:
            return position / self.warmup_iter if self.warmup_iter else 1.0
        done = min(1.0, (position - self.warmup_iter) / self.decay_iters) if self.decay_iters else 1.0
        if self.decay_style == "linear":
            return self.linear_ratio + (1 - self.linear_ratio) * (1 - done)
        if self.decay_style == "cosine":
            return self.decay_ratio + (1 - self.decay_ratio) * (1 + math.cos(math.pi * done)) / 2
        return self.decay_ratio**done if self.decay_style == "exponential" else 1.0

    def step(self, step_num: int | None = None) -> None:
        """Set the optimizer's rate for the next step, or for step `step_num`."""
        self.position: int = self.position + 1 if step_num is None else step_num
        for group in self.optimizer.param_groups:
            group["lr"] = self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        """The position alone. The shape is always the constructor's, so a new one is never ignored."""
        return {"position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step(state["position"])
