"""Dividing a model's layers into pipeline stages that take about equally long."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from megalm.config import ParallelConfig
from megalm.models.base import weights_per_token
from megalm.models.decoder import Decoder

# Work that is not a matmul is bound by memory. A GPU does about this many FLOPs in the time that it moves a byte.
_FLOPS_PER_BYTE = 200
# The bytes that a forward and a backward pass move for each of a token's features, or for each of its logits.
_LAYER_BYTES, _EMBEDDING_BYTES, _LOGIT_BYTES = 150, 14, 6


def pipeline_stages(model: Decoder, parallel: ParallelConfig, seq_len: int) -> list[range]:
    """The layers of each stage, counting an encoder's first. The model must not have been laid out yet."""
    sizes: Sequence[int]
    if parallel.stage_count == 1:
        sizes = [model.config.total_layers]
    else:
        sizes = parallel.stage_layers or balanced_sizes(layer_costs(model, seq_len), parallel.stage_count)
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def layer_costs(model: Decoder, seq_len: int) -> tuple[int, ...]:
    """What one token costs in each layer, in FLOPs. The embeddings and the loss count towards the nearest layer."""
    config, vocab_size = model.config, model.embedding.vocab_size
    loss = vocab_size * (6 * (config.embedding_rank or config.hidden) + _LOGIT_BYTES * _FLOPS_PER_BYTE)
    costs: list[float] = []
    for stack in reversed(model.stacks()):
        own, blocks = [], stack.own_blocks()
        for spec, number in zip(stack.specs, stack.block_numbers, strict=True):
            seen = min(seq_len // 2 if stack.is_causal else seq_len, spec.window or seq_len)
            attention = sum(
                sublayer.extra_flops(seen if name == "attention" else seq_len)
                for name, sublayer in blocks[number].sublayers().items()
            )
            moved = _LAYER_BYTES * config.hidden
            own.append(6 * weights_per_token(blocks[number]) + 3 * attention + moved * _FLOPS_PER_BYTE)
        own[0] += _EMBEDDING_BYTES * config.hidden * _FLOPS_PER_BYTE
        costs += own
    # The blocks for multi-token prediction run with the last layer, and each has a loss of its own.
    main, further = costs[: config.total_layers], costs[config.total_layers :]
    main[-1] += sum(further) + loss * (1 + len(further))
    return tuple(round(cost) for cost in main)


@functools.lru_cache(256)
def balanced_sizes(costs: tuple[int, ...], stages: int) -> tuple[int, ...]:
    """Cut `costs` into runs of at least one. The dearest run is as cheap as it can be, and the rest are as even."""
    ends = np.cumsum([0, *costs], dtype=np.float64)
    run_costs = ends - ends[:, None]  # [first layer, last layer + 1]
    run_costs[np.tril_indices(len(ends))] = np.inf
    least_maximum, _ = _best_cuts(run_costs, stages, np.maximum)
    # Small whole numbers have exact squares, so that rounding does not decide between cuts that are equally good.
    squares = np.where(run_costs <= least_maximum, (run_costs / least_maximum * 2**20).round() ** 2, np.inf)
    return _best_cuts(squares, stages, np.add)[1]


def _best_cuts(run_costs: np.ndarray, stages: int, combine: np.ufunc) -> tuple[float, tuple[int, ...]]:
    """By dynamic programming, the least combined cost of `stages` runs that cover all layers, and their sizes."""
    best, starts = run_costs[0], []  # `best[n]` is the least cost of the first n layers in the runs so far.
    for _ in range(stages - 1):
        candidates = combine(best[:, None], run_costs)
        best = candidates.min(0)
        starts.append(candidates.argmin(0))
    cuts = [len(run_costs) - 1]
    for start_of_run in reversed(starts):
        cuts.insert(0, int(start_of_run[cuts[0]]))
    return float(best[-1]), tuple(stop - start for start, stop in pairwise([0, *cuts]))
