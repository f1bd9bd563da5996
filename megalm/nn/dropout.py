"""Dropout whose mask depends on each sample's RNG key and the element's global index, and so not on the layout."""

from torch import Tensor

import mpu


class RngStream:
    """The numbers of the places where a layer draws random values. Renumbering them changes every run."""

    ATTENTION_PROBABILITIES = 0
    ATTENTION_OUTPUT = 1
    FEED_FORWARD_OUTPUT = 2
    ACTIVATION = 3
    CROSS_ATTENTION_PROBABILITIES = 4
    CROSS_ATTENTION_OUTPUT = 5
    ROUTING = 6

    @staticmethod
    def named(name: str) -> int:
        """The number of a further stream. Call it in a constructor, since torch.compile cannot trace it."""
        return 2**8 + mpu.make_key(name) % 2**30


def token_keys(keys: Tensor, stream: int, length: int, shard_index: int = 0) -> Tensor:
    """From the RNG key of each sample [batch], those of the tokens in one sequence shard [batch, length]."""
    return mpu.index_keys(mpu.fold_keys(keys, stream), length, shard_index * length)


def hidden_dropout(
    x: Tensor, p: float, keys: Tensor | None, stream: int, shard_index: int = 0, *, split: bool = False
) -> Tensor:
    """Dropout of `x` [batch, seq, features] that is the same on any layout. With no `keys` it returns `x`.

    `keys` are `ctx.keys`, and `shard_index` says which sequence shard `x` is. Pass `split=True` if the features are
    sharded over the tensor-parallel ranks, as they are between an input and an output projection.
    """
    if keys is None or not p:
        return x
    first_feature = mpu.get_model_parallel_rank() * x.shape[-1] if split else 0
    return mpu.keyed_dropout(x, p, token_keys(keys, stream, x.shape[1], shard_index), first_feature)
