"""The position schemes by their names in the config."""

from megalm.nn import position_biases as biases
from megalm.nn import positions

SCHEMES: dict[str, type[positions.NoPositions]] = {
    "learned": positions.Learned,
    "sinusoidal": positions.Sinusoidal,
    "rotary": positions.Rotary,
    "rotary_pairs": positions.RotaryPairs,
    "xpos": positions.XPos,
    "alibi": biases.Alibi,
    "alibi_learned": biases.AlibiLearned,
    "alibi_halves": biases.AlibiHalves,
    "buckets": biases.Buckets,
    "buckets_both": biases.BucketsBothWays,
    "relative": biases.Relative,
    "relative_capped": biases.RelativeCapped,
    "none": positions.NoPositions,
}
