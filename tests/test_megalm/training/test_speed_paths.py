"""What speed depends on, short of timing it: whole graphs and the profile."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from megalm.nn.attention import Attention
from megalm.tasks import make_task
from megalm.training.run import build_model, set_up_afresh
from tests.jobs import megalm, write_config
from tests.models import VARIANTS
from tests.runs import assert_same_run, merged, run, tiny, toy_pairs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["learned", "llama", "alibi", "relative", "mbart"])
def test_all_blocks_of_a_stack_are_one_graph_with_dropout_and_autocast(tmp_path, name):
    sections = {"model": VARIANTS[name]} if name in VARIANTS else toy_pairs(tmp_path)
    setup, graphs = set_up_afresh(tiny(tmp_path / "run", **merged(sections, {"model": {"layers": 3}}))), []
    model = build_model(setup.config, torch.device("cpu")).to_empty(device="cpu")
    torch.compiler.reset()

    def note(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model.all_blocks():
        block.compile(fullgraph=True, backend=note)
    with closing(make_task(setup.config, setup.corpora, torch.device("cpu"))) as task:
        (batch,) = task.micro_batches(1)
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                task.loss_sums(model, batch)
    torch.compiler.reset()
    assert len(graphs) == 1 + (name == "mbart")


def test_heads_are_repeated_for_context_ranks_in_one_graph_when_the_sizes_are_symbols():
    layer, split = SimpleNamespace(head_size=3), SimpleNamespace(head_shards=4, to_heads=lambda parts: parts)
    heads = torch.compile(Attention._split_heads, fullgraph=True, dynamic=True, backend="eager")
    parts = heads(layer, torch.arange(8).repeat_interleave(3).view(1, 1, 24), [4, 2, 2], split)
    assert [part[0, :, 0, 0].tolist() for part in parts] == [[0, 1, 2, 3], [4, 4, 5, 5], [6, 6, 7, 7]]


@pytest.mark.slow
def test_profile_traces_three_steps_on_each_rank_and_changes_nothing(tmp_path, reference):
    done = megalm("train", write_config(tmp_path), "--profile", "--nproc", 2)
    assert "steps 4 to 6" in done.stderr
    for rank in (0, 1):
        events = json.loads((tmp_path / f"run/profile/rank_{rank}.json").read_text())["traceEvents"]
        assert [event["name"] for event in events].count("forward") == 3
        assert "aten::mm" in (tmp_path / f"run/profile/rank_{rank}.txt").read_text()
    assert_same_run(tmp_path / "run", reference)


def test_a_job_too_short_to_warm_up_is_still_profiled(tmp_path):
    run(tmp_path, train={"profile_steps": 3, "stop_at": 2})
    events = json.loads((tmp_path / "profile/rank_0.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("optimizer") == 2
