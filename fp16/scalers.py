"""Loss scalers, whose factor lifts small gradients into fp16's range."""

from collections.abc import Mapping
from typing import Any


class LossScaler:
    """A fixed scale. `skipped_steps` counts the overflows."""

    _SAVED: tuple[str, ...] = ("skipped_steps",)

    def __init__(self, scale: float = 1) -> None:
        if not scale > 0:
            raise ValueError(f"The loss scale is {scale}; it must be above 0")
        self.loss_scale = float(scale)
        self.skipped_steps = 0

    @property
    def at_floor(self) -> bool:
        """Whether the scale can fall no further, so that it is no cure for an overflow."""
        return True

    def update_scale(self, overflow: bool) -> None:
        """End a step, and count it as skipped if it overflowed."""
        self.skipped_steps += overflow

    def state_dict(self) -> dict[str, Any]:
        """What has changed since construction, as plain numbers."""
        return {name: getattr(self, name) for name in self._SAVED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what this kind of scaler shares with the one that saved `state`."""
        vars(self).update({name: state[name] for name in self._SAVED if name in state})


class DynamicLossScaler(LossScaler):
    """A scale that falls after overflows and rises after `scale_window` clean steps in a row.

    The first cut waits for `delayed_shift` overflows. That allowance is refilled when the scale rises
    or, with `consecutive_hysteresis`, by any clean step.
    """

    _SAVED = ("skipped_steps", "loss_scale", "clean_steps", "hysteresis")

    def __init__(
        self,
        init_scale: float = 2**32,
        scale_factor: float = 2,
        scale_window: int = 1000,
        min_scale: float = 1,
        delayed_shift: int = 1,
        consecutive_hysteresis: bool = False,
    ) -> None:
        super().__init__(init_scale)
        if scale_factor <= 1 or scale_window < 1 or delayed_shift < 1 or not 0 < min_scale <= init_scale:
            raise ValueError(
                "A dynamic loss scale needs scale_factor above 1, scale_window and delayed_shift of at "
                "least 1, and min_scale above 0 and at most init_scale"
            )
        self.scale_factor = scale_factor
        self.scale_window = scale_window
        self.min_scale = float(min_scale)
        self.delayed_shift = delayed_shift
        self.consecutive_hysteresis = consecutive_hysteresis
        self.hysteresis = delayed_shift
        self.clean_steps = 0

    @property
    def at_floor(self) -> bool:
        """Whether the scale has reached `min_scale`, so that lowering it can no longer cure an overflow."""
        return self.loss_scale <= self.min_scale

    def update_scale(self, overflow: bool) -> None:
        """End a step: lower the scale after an overflow, or raise it after enough clean steps."""
        super().update_scale(overflow)
        if overflow:
            self.clean_steps = 0
            if self.hysteresis > 1:
                self.hysteresis -= 1
            else:
                self.loss_scale = max(self.loss_scale / self.scale_factor, self.min_scale)
            return
        self.clean_steps += 1
        if self.clean_steps >= self.scale_window:
            self.clean_steps = 0
            self.loss_scale *= self.scale_factor
        if self.clean_steps == 0 or self.consecutive_hysteresis:
            self.hysteresis = self.delayed_shift
