"""What Muon's update costs beyond AdamW's: each matrix travels to one owner, which orthogonalizes it."""

import math
from typing import NamedTuple

from megalm.optim.muon import ITERATIONS
from megalm.optim.owners import ROUND_ELEMENTS
from megalm.training.run.planner.job import Rank, Step


class MuonCost(NamedTuple):
    """One rank's FLOPs, the bytes that it sends, and the bytes of its buffers."""

    flops: float = 0
    sent: float = 0
    scratch: float = 0


def _newton_schulz_flops(shape: tuple[int, ...]) -> int:
    """Each iteration forms the Gram matrix of the shorter side, squares it, and multiplies the matrix by the result."""
    short, long = sorted(shape)
    return ITERATIONS * (4 * short**2 * long + 2 * short**3)


def muon_cost(step: Step, rank: Rank) -> MuonCost:
    """It assumes that the matrices are dealt out evenly among the ranks of a pipeline stage."""
    if not rank.matrices:
        return MuonCost()
    owners = step.tensor * step.layout.holders
    flops = sum(count * _newton_schulz_flops(shape) for shape, count in rank.matrices.items())
    owned = sum(count * math.prod(shape) for shape, count in rank.matrices.items()) / owners
    largest = max(map(math.prod, rank.matrices))
    result_bytes = 2 if step.on_gpu and step.number_bytes == 2 else 4
    # One copy of each shard goes to the owner in fp32, and the result goes back to every copy.
    copies = max(1.0, step.updated(rank, block=True) / owned)
    sent = owned * copies * (4 + result_bytes) * (owners - 1) / owners
    # A round holds its shards, the messages, and the results. The iteration has its own copies.
    in_round = max(largest, min(owned, ROUND_ELEMENTS))
    messages = 4 + 2 * copies * result_bytes if owners > 1 else 0
    scratch = in_round * (4 + result_bytes + messages) + largest * (2 * 4 + 2 * result_bytes)
    return MuonCost(max(flops / owners, *map(_newton_schulz_flops, rank.matrices)), sent, scratch)
