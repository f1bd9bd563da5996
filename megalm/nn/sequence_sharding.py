"""Sharding the sequence axis, for context parallelism and sequence parallelism."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import mpu


class SequenceSharding(NamedTuple):
    """The context-parallel and sequence-parallel degrees.

    A sequence is cut into `context` shards, and the tensor-parallel group cuts each of those into `tensor` shards.

    Attention needs the other context shards. Groups of consecutive context ranks first trade heads for tokens by an
    all-to-all, as in DeepSpeed-Ulysses. That leaves `all_gather` parts of the sequence, whose ranks then all-gather
    their keys and values. If it is 1, the all-to-all gives each rank whole sequences.
    """

    context: int = 1
    tensor: int = 1
    all_gather: int = 1

    @property
    def head_shards(self) -> int:
        """The number of context ranks in an all-to-all, which divide a tensor rank's heads among them."""
        return self.context // self.all_gather

    @property
    def head_rank(self) -> int:
        return self.context_rank % self.head_shards

    @property
    def context_rank(self) -> int:
        return mpu.get_context_parallel_rank() if self.context > 1 else 0

    @property
    def shard_index(self) -> int:
        """The index of this rank's shard among all `context * tensor` shards."""
        tensor_rank = mpu.get_model_parallel_rank() if self.tensor > 1 else 0
        return self.context_rank * self.tensor + tensor_rank

    def context_shard(self, values: Tensor) -> Tensor:
        """The part of `values` [batch, seq, ...] that belongs to this rank's tensor-parallel group."""
        return values if self.context == 1 else values.unflatten(1, (self.context, -1))[:, self.context_rank]

    def local_shard(self, values: Tensor) -> Tensor:
        """The part of `values` [batch, seq, ...] that belongs to this rank."""
        return values.unflatten(1, (self.context * self.tensor, -1))[:, self.shard_index]

    def attention_shard(self, values: Tensor) -> Tensor:
        """The part of `values` [batch, seq, ...] whose queries this rank has after `to_heads`."""
        if self.all_gather == 1:
            return values
        return values.unflatten(1, (self.all_gather, -1))[:, self.context_rank // self.head_shards]

    def scatter(self, x: Tensor) -> Tensor:
        """From a context shard of hidden states to the local shard. The backward pass all-gathers."""
        return x if self.tensor == 1 else mpu.scatter_to_sequence_parallel_region(x)

    def gather(self, x: Tensor) -> Tensor:
        """All-gather local shards of hidden states into the context shard."""
        return x if self.tensor == 1 else mpu.gather_from_sequence_parallel_region(x)

    def to_heads(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """One all-to-all, from sequence shards [batch, seq, heads, head size] to longer ones with fewer heads."""
        if self.head_shards == 1:
            return parts
        by_rank = [part.unflatten(2, (self.head_shards, -1)).movedim(2, 0) for part in parts]
        received = mpu.context_all_to_all(torch.cat(by_rank, 3)).transpose(0, 1).flatten(1, 2)
        return received.split([part.shape[3] for part in by_rank], 2)

    def to_tokens(self, attended: Tensor) -> Tensor:
        """The inverse of `to_heads`, for the attention's result [batch, seq, heads x head size]."""
        if self.head_shards == 1:
            return attended
        by_rank = attended.unflatten(1, (self.head_shards, -1)).transpose(0, 1)
        return mpu.context_all_to_all(by_rank).movedim(0, 2).flatten(2)

    def local_heads(self, values: Tensor, axis: int) -> Tensor:
        """Of `values` for each head of this tensor rank, those of the heads that `to_heads` gives this rank."""
        return values if self.head_shards == 1 else values.chunk(self.head_shards, axis)[self.head_rank]
