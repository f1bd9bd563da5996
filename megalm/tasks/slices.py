"""Which rows of a global batch a data-parallel rank takes."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class RankSlice:
    """`rows` of the global batch, cut into micro-batches of `sizes`.

    All ranks run equally many micro-batches, as their collectives must pair up. Where the rows do not
    reach, the last micro-batch is one `filler` row that carries no loss.
    """

    rows: range
    sizes: list[int]
    filler: bool


def rank_slice(batch: int, micro_batch: int | None, rank: int, ranks: int) -> RankSlice:
    rows = range(batch * rank // ranks, batch * (rank + 1) // ranks)
    largest = math.ceil(batch / ranks)
    size = micro_batch or largest
    sizes = [min(size, len(rows) - start) for start in range(0, len(rows), size)]
    filler = len(sizes) < math.ceil(largest / size)
    return RankSlice(rows, [*sizes, 1] if filler else sizes, filler)


def default_micro_batch(batch: int, replicas: int, pipeline: int) -> int:
    """A replica's share or, so that a pipeline is seldom idle, four micro-batches for each of its ranks."""
    return math.ceil(batch / (replicas * (4 * pipeline if pipeline > 1 else 1)))
