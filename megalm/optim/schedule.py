"""A learning rate that rises linearly and then decays."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

_STYLES = ("linear", "cosine", "exponential", "constant", "cosine_restarts", "inverse_sqrt", "wsd")
LR_FACTOR = "megalm_lr_factor"  # The key of a parameter group that multiplies its learning rate.


class _HasGroups(Protocol):
    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


class AnnealingLR:
    """A learning-rate schedule that warms up to `start_lr` over `warmup_iter` steps, and decays over `num_iters`
    more.

    The linear and wsd styles end at `linear_ratio` of the peak, and the others at `decay_ratio`. wsd holds the peak
    until the last `cooldown_iters` steps. cosine_restarts decays `cycles` times, and cosine runs through `waves`
    periods. With no style it is constant. The first learning rate is that of step `last_iter + 1`.
    """

    def __init__(
        self,
        optimizer: _HasGroups,
        start_lr: float,
        warmup_iter: float,
        num_iters: float,
        decay_style: str | None = None,
        last_iter: int = -1,
        decay_ratio: float = 0.5,
        *,
        linear_ratio: float = 0.0,
        cycles: float = 1,
        waves: float = 0.5,
        cooldown_iters: float = 0,
        log_warmup: bool = False,
    ) -> None:
        self.decay_style = (decay_style or "constant").lower()
        if self.decay_style not in _STYLES:
            raise ValueError(f"decay_style is {decay_style!r}; use one of {', '.join(_STYLES)}")
        ratios_fit = 0 <= decay_ratio <= 1 and 0 <= linear_ratio <= 1
        if min(start_lr, warmup_iter, num_iters, cycles, waves, cooldown_iters) < 0 or not ratios_fit:
            raise ValueError(
                "The rate and the step counts must not be negative, and a ratio lies from 0 to 1"
            )
        self.optimizer = optimizer
        self.start_lr = start_lr
        self.warmup_iter = warmup_iter
        self.decay_iters = num_iters
        self.decay_ratio = decay_ratio
        self.linear_ratio = linear_ratio
        self.cycles = cycles
        self.waves = waves
        self.cooldown_iters = cooldown_iters
        self.log_warmup = log_warmup
        self.step(last_iter + 1)

    def get_lr(self) -> float:
        """Return the learning rate of the current step."""
        return self.start_lr * self._multiplier(self.position)

    def _multiplier(self, position: int) -> float:
        style, warmup, length = self.decay_style, self.warmup_iter, self.decay_iters
        if position < warmup and self.log_warmup:
            return math.log(position) / math.log(warmup) if position > 1 else 0.0
        if position <= warmup or style == "constant":
            return min(1.0, position / warmup) if warmup else 1.0
        if style == "inverse_sqrt":
            return max(self.decay_ratio, math.sqrt(max(warmup, 1) / position))
        left = max(0, warmup + length - position)
        if style in ("linear", "wsd"):
            span = min(self.cooldown_iters, length) if style == "wsd" else length
            return self.linear_ratio + (1 - self.linear_ratio) * (min(1.0, left / span) if span else left > 0)
        done = 1 - left / length if length else 1.0
        if style == "cosine_restarts":  # Each cycle ends on the floor.
            done = round(done * self.cycles, 12) % 1 or 1.0
        elif style == "cosine":
            done *= 2 * self.waves
        if style == "exponential":
            return self.decay_ratio**done
        return self.decay_ratio + (1 - self.decay_ratio) * (1 + math.cos(math.pi * done)) / 2

    def step(self, step_num: int | None = None) -> None:
        """Set the optimizer's learning rate for the next step, or for step `step_num`."""
        self.position: int = self.position + 1 if step_num is None else step_num
        for group in self.optimizer.param_groups:
            group["lr"] = self.get_lr() * group.get(LR_FACTOR, 1)

    def state_dict(self) -> dict[str, Any]:
        """Return only the current step, so that a resume follows the constructor's arguments if they have changed."""
        return {"position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the step in `state`, and set its learning rate."""
        self.step(state["position"])
