"""The layout never changes the run."""

import json
import random

import pytest
import torch

from megalm.checkpoint import open_checkpoint
from megalm.tasks.slices import rank_slice
from tests.runs import OTHER_TEXT, TEXT, assert_same_run, curve, run, tensors

LAYOUTS = {
    "tp2": (2, 2, {}),
    "tp4": (4, 4, {}),
    "dp2": (2, 1, {}),
    "dp3 uneven": (3, 1, {}),
    "dp3 with a filler": (3, 1, {"micro_batch": 2}),
    "tp2 x dp2": (4, 2, {}),
    "micro 1": (1, 1, {"micro_batch": 1}),
    "micro 3": (1, 1, {"micro_batch": 3}),
    "recompute": (1, 1, {"recompute": True}),
    "all at once": (4, 2, {"micro_batch": 3, "recompute": True}),
}


def test_the_reference_learns_clips_and_drops_out(reference, tmp_path):
    assert curve(reference)[-1] < curve(reference)[0] - 1
    assert min(curve(reference, "grad_norm")) > 0.5
    for rate in ("attention_dropout", "hidden_dropout"):
        run(tmp_path / rate, model={rate: 0})
        with pytest.raises(AssertionError):
            assert_same_run(tmp_path / rate, reference)


@pytest.mark.parametrize(("ranks", "tensor", "train"), LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_one_process_run(reference, tmp_path, ranks, tensor, train):
    run(tmp_path, ranks, tensor, train=train)
    assert_same_run(tmp_path, reference)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_run(reference, tmp_path):
    """Through Inductor. test_fast_paths.py traces the other layouts."""
    run(tmp_path, 2, 2, train={"compile": True})
    assert_same_run(tmp_path, reference)
    with open_checkpoint(tmp_path) as checkpoint:  # The job did not fall back to eager blocks.
        assert checkpoint.manifest.state["fast_path"]["compile"]


def test_one_seed_gives_one_initial_model(tmp_path):
    frozen = {"train": {"steps": 1}, "optim": {"lr": 0}}
    models = []
    for ranks, tensor, seed in [(1, 1, 1), (2, 2, 1), (4, 4, 1), (4, 2, 1), (1, 1, 2)]:
        run(tmp_path / str(len(models)), ranks, tensor, run={"seed": seed}, **frozen)
        models.append(tensors(tmp_path / str(len(models))))
    first, *same, other_seed = models
    for model in same:
        torch.testing.assert_close(model, first, rtol=0, atol=0)
    corners = [part.flatten()[0] for w in first.values() if w.dim() == 2 for part in w.chunk(4)]
    assert len(torch.stack(corners).unique()) == len(corners)
    assert not torch.equal(first["embedding.tokens.weight"], other_seed["embedding.tokens.weight"])
    assert first["embedding.tokens.weight"].shape == (401, 32)


def test_prompts_resets_blends_and_smoothing_keep_the_promise(tmp_path):
    draw, pairs = random.Random(0), tmp_path / "pairs.jsonl"
    records = [{"prompt": "q" * draw.randint(0, 40), "text": "a" * draw.randint(1, 9)} for _ in range(200)]
    pairs.write_text("\n".join(map(json.dumps, records)))
    sources = [{"path": str(pairs), "weight": 2}, {"path": TEXT, "weight": 1}]
    sections = {
        "data": {"train": sources, "reset_positions": True, "reset_attention": True, "test": OTHER_TEXT},
        "train": {"label_smoothing": 0.1, "micro_batch": 3},
    }
    run(tmp_path / "one", **sections)
    run(tmp_path / "four", 4, 2, **sections)
    assert_same_run(tmp_path / "four", tmp_path / "one")
    for key in ("valid_loss/pairs.jsonl", "valid_loss/textwrap.py", "test_loss"):
        assert curve(tmp_path / "four", key) == pytest.approx(curve(tmp_path / "one", key), rel=1e-4) != []


def test_slices_deal_out_each_row_once_in_equally_many_micro_batches():
    draw = random.Random(0)
    for _ in range(500):
        batch, ranks, micro = draw.randint(1, 40), draw.randint(1, 9), draw.choice([None, 1, 2, 3, 50])
        slices = [rank_slice(batch, micro, rank, ranks) for rank in range(ranks)]
        assert [row for part in slices for row in part.rows] == list(range(batch))
        assert len({len(part.sizes) for part in slices}) == 1
        assert all(sum(part.sizes) == len(part.rows) + part.filler for part in slices)
        assert all(0 < size <= (micro or batch) for part in slices for size in part.sizes)
