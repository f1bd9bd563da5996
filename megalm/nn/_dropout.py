"""Dropout of the residual stream, which every rank of a tensor group holds whole."""

from torch import Tensor

import mpu


def hidden_dropout(x: Tensor, rate: float, keys: Tensor | None, site: int) -> Tensor:
    """Drop features of `x` [batch, seq, hidden] by each sample's key [batch]. No keys, no dropout."""
    if keys is None or not rate:
        return x
    return mpu.keyed_dropout(x, rate, mpu.index_keys(mpu.fold_keys(keys, site), x.shape[1]))
