"""Matmuls that are cut into pieces, so that their collective runs beside them.

The all-gather and the reduce-scatter become rings (Wang et al. 2022): while a rank multiplies one sequence shard, the
next one travels. They send as much as the plain collectives do. None of these functions is differentiable.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mpu.collectives import start_all_reduce, start_ring_shift
from mpu.groups import get_model_parallel_rank, get_model_parallel_world_size

# Multiplies some tokens [tokens, inputs] by a layer's matrix, and writes the result into its second argument.
Multiply = Callable[[Tensor, Tensor], Tensor]


def all_gather_and_multiply(
    shard: Tensor, multiply: Multiply, outputs: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Multiply the whole sequence, of which `shard` [batch, seq, inputs] is this rank's part.

    Returns the product [tokens, outputs], and the shards of all ranks [ranks, batch, seq, inputs].
    """
    rank, ranks = get_model_parallel_rank(), get_model_parallel_world_size()
    shards = shard.new_empty(ranks, *shard.shape)
    shards[rank] = shard
    product = shard.new_empty(len(shard), ranks, shard[0].numel() // shard.shape[-1], outputs, dtype=dtype)
    for step in range(ranks):
        source = (rank - step) % ranks
        arriving = start_ring_shift(shards[source], shards[source - 1]) if step + 1 < ranks else None
        tokens, place = shards[source].flatten(0, -2), product[:, source]
        if place.is_contiguous():
            multiply(tokens, place.view(-1, outputs))
        else:
            place.copy_(multiply(tokens, place.new_empty(len(tokens), outputs)).view_as(place))
        if arriving is not None:
            arriving()
    return product.view(-1, outputs), shards


def multiply_and_reduce_scatter(x: Tensor, multiply: Multiply, outputs: int, dtype: torch.dtype) -> Tensor:
    """Multiply `x` [batch, seq, inputs], and return the sum over the ranks of this rank's sequence shard, as tokens.

    Each shard's sum goes once round the ring, and ends at its owner.
    """
    rank, ranks = get_model_parallel_rank(), get_model_parallel_world_size()
    shards, arriving = x.unflatten(1, (ranks, -1)), None
    for step in range(1, ranks + 1):
        tokens = shards[:, (rank - step) % ranks].reshape(-1, x.shape[-1])
        total = multiply(tokens, x.new_empty(len(tokens), outputs, dtype=dtype))
        if arriving is not None:
            total += arriving()
        if step < ranks:
            arriving = start_ring_shift(total, torch.empty_like(total))
    return total


def all_reduce_pieces(ranks: int) -> int:
    """The last piece's all-reduce has no matmul beside it, so even two ranks take four pieces."""
    return max(4, ranks)


def multiply_and_all_reduce(x: Tensor, multiply: Multiply, outputs: int, dtype: torch.dtype) -> Tensor:
    """Multiply `x` [..., inputs], and sum the result [tokens, outputs] over the ranks, a piece at a time."""
    tokens, pieces = x.reshape(-1, x.shape[-1]), all_reduce_pieces(get_model_parallel_world_size())
    product = x.new_empty(len(tokens), outputs, dtype=dtype)
    sums = [
        start_all_reduce(multiply(piece, place))
        for piece, place in zip(tokens.chunk(pieces), product.chunk(pieces), strict=True)
    ]
    for wait in sums:
        wait()
    return product
