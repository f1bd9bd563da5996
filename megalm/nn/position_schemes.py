"""The position schemes by their names in the config."""

from megalm.nn import position_biases as biases
from megalm.nn import positions

POSITION_SCHEMES: dict[str, type[positions.PositionScheme]] = {
    "learned": positions.Learned,
    "sinusoidal": positions.Sinusoidal,
    "rotary": positions.RoPE,
    "rotary_pairs": positions.InterleavedRoPE,
    "xpos": positions.XPos,
    "alibi": biases.Alibi,
    "alibi_learned": biases.LearnedAlibi,
    "alibi_halves": biases.AlibiHalves,
    "buckets": biases.Buckets,
    "buckets_both": biases.BucketsBothWays,
    "relative": biases.Relative,
    "relative_capped": biases.RelativeCapped,
    "none": positions.PositionScheme,
}
