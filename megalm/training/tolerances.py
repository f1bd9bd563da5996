"""How far apart two correct computations of one gradient may be, through rounding alone."""

from megalm.config import Config

# The largest relative error of a rank's whole gradient. Fused kernels round less often than eager ones, so the two
# differ by the rounding of the precision, summed over the layers. A faulty kernel is off by far more.
_TOLERANCES = {"fp32": 2e-3, "tf32": 0.03, "fp16": 0.05, "bf16": 0.1, "fp8": 0.3}
# With experts, rounding also sends a few tokens elsewhere.
_WITH_ROUTING = {"fp32": 0.05, "tf32": 0.1, "fp16": 0.15, "bf16": 0.3, "fp8": 0.5}
# A gradient that is 0 in theory, as that of a key's bias, is all rounding. It is measured against the others' size.
NOISE_FLOOR = 0.1


def gradient_tolerance(config: Config, *, routes_tokens: bool) -> float:
    precision: str = config.train.precision
    precision = "tf32" if precision == "fp32" and config.train.tf32 else precision
    return (_WITH_ROUTING if routes_tokens else _TOLERANCES)[precision]


def tolerance_for_one_parameter(tolerance: float) -> float:
    """It is wider: a trained GPT-2's norm weights differ by 10% between correct bf16 kernels."""
    return min(3 * tolerance, 0.75)
