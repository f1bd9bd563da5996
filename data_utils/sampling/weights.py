"""Weights as integers, so that shares are exact at any sample index."""

import math
from collections.abc import Sequence
from fractions import Fraction

from data_utils.errors import DataError


def integer_weights(weights: Sequence[float], purpose: str) -> list[int]:
    """The smallest integers in the ratio of the weights, as they are written: 0.9 is nine tenths."""
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise DataError(
            f"The {purpose} weights are {', '.join(map(str, weights)) or 'empty'}. "
            "Give finite numbers that are not negative, at least one of them above 0."
        )
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    scaled = [int(fraction * scale) for fraction in fractions]
    common = math.gcd(*scaled)
    return [weight // common for weight in scaled]
