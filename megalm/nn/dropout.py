"""Dropout of activations, by each sample's key."""

from torch import Tensor

import mpu


class Site:
    """The places where a block draws. Renumbering them changes every run."""

    PROBABILITIES, ATTENTION_OUTPUT, FEED_FORWARD_OUTPUT, ACTIVATION, CROSS_PROBABILITIES, CROSS_OUTPUT = (
        range(6)
    )
    ROUTING, LAYER_DROP = range(6, 8)

    @staticmethod
    def named(name: str) -> int:
        """For an option that stands in many places."""
        return 2**8 + mpu.make_key(name) % 2**30


def hidden_dropout(
    x: Tensor, rate: float, keys: Tensor | None, site: int, stretch: int = 0, *, split: bool = False
) -> Tensor:
    """Drop features of `x` [batch, seq, features] by `keys` [batch]. No keys, no dropout.

    `x` is that `stretch` of each sequence. With `split`, each rank of the tensor group holds a share of the features.
    """
    if keys is None or not rate:
        return x
    first_feature = mpu.get_model_parallel_rank() * x.shape[-1] if split else 0
    tokens = mpu.index_keys(mpu.fold_keys(keys, site), x.shape[1], stretch * x.shape[1])
    return mpu.keyed_dropout(x, rate, tokens, first_feature)
