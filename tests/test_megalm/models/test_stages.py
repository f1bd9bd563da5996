"""Pipeline stages of about equal cost."""

import random
from itertools import accumulate, combinations, pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megalm.config import ModelConfig, ParallelConfig
from megalm.models import outline
from megalm.models.stages import balanced_sizes, layer_costs, pipeline_stages

LLAMA_8B = {"arch": "llama", "layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn_hidden": 14336}


def _outline(**keys):
    return outline(ModelConfig(**{"vocab_size": 128256, "max_positions": 8192} | LLAMA_8B | keys))


def test_no_other_cut_has_a_cheaper_dearest_stage():
    draw = random.Random(0)
    for _ in range(200):
        costs = tuple(draw.choice([5, 5, 7, 30]) for _ in range(draw.randint(1, 9)))
        stages = draw.randint(1, len(costs))

        def dearest(cuts, costs=costs):
            return max(sum(costs[start:stop]) for start, stop in pairwise(cuts))

        sizes = balanced_sizes(costs, stages)
        assert (len(sizes), sum(sizes)) == (stages, len(costs)) and min(sizes) > 0
        every_cut = [[0, *cuts, len(costs)] for cuts in combinations(range(1, len(costs)), stages - 1)]
        assert dearest(accumulate(sizes, initial=0)) == min(map(dearest, every_cut))


@pytest.mark.parametrize(
    ("keys", "parallel", "sizes"),
    [
        ({}, {"pipeline": 8}, [4, 4, 4, 4, 4, 5, 5, 2]),
        ({"vocab_size": 256}, {"pipeline": 4}, [8, 8, 8, 8]),
        ({}, {"pipeline": 2, "stage_layers": [30, 2]}, [30, 2]),
    ],
    ids=["the loss costs two layers", "a small vocabulary", "as given"],
)
def test_the_last_stage_makes_room_for_the_loss(keys, parallel, sizes):
    found = [len(stage) for stage in pipeline_stages(_outline(**keys), ParallelConfig(**parallel), 8192)]
    assert (sorted(found[:-1]), found[-1]) == (sorted(sizes[:-1]), sizes[-1])


def test_the_costs_are_near_the_flops_that_torch_counts():
    def counted(layers):
        model, tokens = _outline(layers=layers).train(), torch.zeros(1, 64, dtype=torch.int64, device="meta")
        with FlopCounterMode(display=False) as counter:
            model(tokens).sum().backward()
        return counter.get_total_flops() / 64

    layer = counted(2) - counted(1)
    _, middle, last = layer_costs(_outline(layers=3), 64)
    assert layer < middle < 1.15 * layer  # The rest is the time of what is bound by memory.
    assert counted(1) < last < 1.15 * counted(1)
