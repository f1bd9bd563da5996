"""Sequences of which a rank holds only a stretch, between the layers that need them whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import mpu


class Split(NamedTuple):
    """Into how many stretches the `context` group cuts each sequence, and the `tensor` group each of those."""

    context: int = 1
    tensor: int = 1

    @property
    def context_rank(self) -> int:
        return mpu.get_context_parallel_rank() if self.context > 1 else 0

    @property
    def place(self) -> int:
        """The number of this rank's stretch."""
        return self.context_rank * self.tensor + (mpu.get_model_parallel_rank() if self.tensor > 1 else 0)

    def of_context(self, values: Tensor) -> Tensor:
        """The stretch of [batch, seq] that this rank's tensor group has."""
        return values if self.context == 1 else values.unflatten(1, (self.context, -1))[:, self.context_rank]

    def own(self, values: Tensor) -> Tensor:
        """This rank's stretch of [batch, seq]."""
        return values.unflatten(1, (self.context * self.tensor, -1))[:, self.place]

    def scatter(self, x: Tensor) -> Tensor:
        """From the tensor group's stretch of states to this rank's."""
        return x if self.tensor == 1 else mpu.scatter_to_sequence_parallel_region(x)

    def gather(self, x: Tensor) -> Tensor:
        return x if self.tensor == 1 else mpu.gather_from_sequence_parallel_region(x)

    def to_heads(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """From stretches [batch, seq, heads, size] to whole sequences of a share of the heads, in one all-to-all."""
        if self.context == 1:
            return parts
        shares = [part.unflatten(2, (self.context, -1)).movedim(2, 0) for part in parts]
        joined = mpu.context_all_to_all(torch.cat(shares, 3)).transpose(0, 1).flatten(1, 2)
        return joined.split([share.shape[3] for share in shares], 2)

    def to_tokens(self, mixed: Tensor) -> Tensor:
        """The way back, for [batch, seq, features]."""
        if self.context == 1:
            return mixed
        stretches = mixed.unflatten(1, (self.context, -1)).transpose(0, 1)
        return mpu.context_all_to_all(stretches).movedim(0, 2).flatten(2)

    def own_heads(self, values: Tensor, axis: int) -> Tensor:
        """Of something that has each head of this tensor rank, what goes with `to_heads`."""
        return values if self.context == 1 else values.chunk(self.context, axis)[self.context_rank]
