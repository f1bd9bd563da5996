"""Linear and logarithmic scales, their ticks, and short spellings of numbers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_LOG_ABOVE_RATIO = 20
_MAX_TICKS = 7


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False

    @classmethod
    def covering(cls, values: np.ndarray, *, may_be_log: bool = False) -> "Scale":
        """The scale of the finite `values`. It is logarithmic if they are positive and far apart."""
        values = values[np.isfinite(values)]
        if not len(values):
            return cls(0, 1)
        low, high = float(values.min()), float(values.max())
        if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-300):
            margin = abs(low) / 10
            return cls(low - margin, high + margin) if margin > 1e-300 else cls(0, 1)
        return cls(low, high, may_be_log and low > 0 and high > _LOG_ABOVE_RATIO * low)

    def fraction(self, values: Any) -> np.ndarray:
        """Map `low` to 0 and `high` to 1."""
        transform = np.log if self.log else np.asarray
        return (transform(values) - transform(self.low)) / (transform(self.high) - transform(self.low))

    def ticks(self) -> list[float]:
        """Round values within the scale."""
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            for factors in ((1, 2, 5), (1, 3), (1,)):
                candidates = (factor * 10.0**power for power in powers for factor in factors)
                ticks = [tick for tick in candidates if self.low <= tick <= self.high]
                if len(ticks) <= _MAX_TICKS:
                    break
            return ticks[:: math.ceil(len(ticks) / _MAX_TICKS)]
        least = (self.high - self.low) / _MAX_TICKS
        unit = 10.0 ** math.floor(math.log10(least))
        spacing = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= least)
        first, last = math.ceil(self.low / spacing - 1e-9), math.floor(self.high / spacing + 1e-9)
        return [multiple * spacing for multiple in range(first, last + 1)]


def format_number(value: float, digits: int = 4) -> str:
    """Spell a number as 2.718, 3e-4 or 1.5M."""
    if not math.isfinite(value):
        return "not finite"
    value = float(f"{value:.{digits}g}")
    if value and not 1e-3 <= abs(value) < 1e15:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):.{digits}g}e{int(exponent)}"
    size, suffix = next((pair for pair in _SUFFIXES if abs(value) >= pair[0]), (1, ""))
    return f"{value / size:.{digits}g}{suffix}"
