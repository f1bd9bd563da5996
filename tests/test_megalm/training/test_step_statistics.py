"""What a run learns from each step's global batch: expert loads, QK-clip's logits, and targets further ahead."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megalm.config import ModelConfig
from megalm.convert import export_model, open_model
from megalm.nn import AuxOutputs, LayerContext
from megalm.nn.masks import Documents
from megalm.runtime.errors import UserError
from megalm.tasks.objective import Objective
from megalm.training.run import check_run, train
from tests.models import SIZES, random_model, random_tokens
from tests.runs import (
    SHARDED,
    At,
    Poison,
    assert_same_run,
    curve,
    merged,
    rows,
    run,
    short_documents,
    step_folder,
    tensors,
    tiny,
    toy_pairs,
)

SHORT = {"train": {"steps": 4, "eval_every": 2, "eval_samples": 3, "log_every": 1}}
BALANCED = {
    "model": {"experts": 4, "expert_hidden": 8, "balance_bias": True, "shared_experts": 1},
    "loss": {"balance": "global", "balance_weight": 1.0, "balance_bias_rate": 0.02, "router_z_loss": 0.01},
}
LOADS, BIAS = (f"blocks.1.feed_forward.router.{name}" for name in ("last_loads", "choice_bias"))


def _assert_same_routing(folder, reference):
    assert_same_run(folder, reference)
    assert_close(tensors(folder, "task"), tensors(reference, "task"), rtol=0, atol=0)
    for row, expected in zip(rows(folder), rows(reference), strict=True):
        logged = {key: value for key, value in expected.items() if "layer_" in key or key.startswith("loss/")}
        assert {key: row[key] for key in logged} == pytest.approx(logged, rel=1e-4)


@pytest.fixture(scope="module")
def balanced(tmp_path_factory):
    run(
        folder := tmp_path_factory.mktemp("balanced"), **merged(SHORT, BALANCED, {"train": {"save_every": 1}})
    )
    return folder


def test_the_loads_count_the_global_batch_once_and_move_the_biases(balanced):
    before, after = (tensors(step_folder(balanced, step))[BIAS] for step in (3, 4))
    loads = tensors(balanced, "task")[LOADS]
    assert loads.sum() == 8 * 16 * 2  # Validation has added nothing.
    assert_close(after - before, 0.02 * (loads.float().mean() - loads).sign())
    row = [row for row in rows(balanced) if "loss" in row][-1]
    assert row["largest_load/layer_2"] == pytest.approx(float(loads.max() / loads.float().mean()))
    assert row["dead_experts/layer_2"] == (loads == 0).sum()
    assert 0 < row["router_entropy/layer_2"] < torch.tensor(4.0).log()
    assert curve(balanced, "loss/balance")[0] == pytest.approx(2)  # Step 1 takes both layers' loads for even.


LAYOUTS = {
    "recomputed, uneven data ranks": (3, {"train": {"recompute": True, "micro_batch": 2}}),
    "experts under HSDP": (
        8,
        merged(SHARDED["hsdp"], {"parallel": {"expert": 2}, "fsdp": {"shard_size": 4}}),
    ),
    "experts under FSDP in a pipeline": (8, {"parallel": {"expert": 2, "pipeline": 2, "backend": "fsdp"}}),
    "ZeRO-3": (2, SHARDED["zero3"]),
}


@pytest.mark.parametrize(("ranks", "sections"), LAYOUTS.values(), ids=LAYOUTS)
def test_no_layout_changes_the_loads(balanced, tmp_path, ranks, sections):
    run(tmp_path, ranks, **merged(SHORT, BALANCED, sections))
    _assert_same_routing(tmp_path, balanced)


def test_a_resumed_run_keeps_its_loads_bit_for_bit(balanced, tmp_path):
    for stop in (2, None):
        run(tmp_path, **merged(SHORT, BALANCED, {"train": {"stop_at": stop}}))
    assert_same_run(tmp_path, balanced, tolerance=0)


@pytest.mark.parametrize(
    "skip",
    [{"callbacks": [Poison([4], parameter="final_norm.weight")]}, {"train": {"skip_steps": [4]}}],
    ids=list,
)
def test_a_skipped_step_leaves_loads_and_biases_alone(balanced, tmp_path, skip):
    run(
        tmp_path,
        callbacks=skip.get("callbacks", ()),
        **merged(SHORT, BALANCED, {"train": skip.get("train", {})}),
    )
    assert tensors(tmp_path, "task")[LOADS].equal(tensors(step_folder(balanced, 3), "task")[LOADS])
    assert tensors(tmp_path)[BIAS].equal(tensors(step_folder(balanced, 3))[BIAS])


def test_a_frozen_router_keeps_its_bias_which_stays_fp32(balanced, tmp_path):
    tuning = {"init_from": str(balanced), "lora_rank": 2, "train_only": ["lora"]}
    run(tmp_path, **merged(SHORT, {"model": tuning, "train": {"precision": "bf16"}}))
    assert tensors(tmp_path)[BIAS].equal(tensors(balanced)[BIAS])


@pytest.mark.parametrize("padded", ["documents", "pairs"])
def test_the_loss_of_each_sequence_survives_padding_and_context_ranks(tmp_path, padded):
    data = {"data": {"train": short_documents(tmp_path)["train"], "samples": "document"}}
    sections = merged(toy_pairs(tmp_path) if padded == "pairs" else data, SHORT, BALANCED)
    sections = merged(sections, {"loss": {"balance": "sequence"}, "train": {"eval_every": 0}})
    run(tmp_path / "one", **sections)
    layout = {
        "parallel": {"context": 2, "expert": 4},
        "train": {"micro_batch": 3} if padded != "pairs" else {},
    }
    run(tmp_path / "many", 4, **merged(sections, layout))
    _assert_same_routing(tmp_path / "many", tmp_path / "one")


def test_each_kind_of_balancing_evens_out_a_router_that_starts_skewed(tmp_path):
    def largest_load(name, model, loss):
        experts = {"layers": 1, "experts": 8, "expert_hidden": 8, "dropout": 0, "init_std": 0.3}
        run(
            tmp_path / name,
            model=experts | model,
            loss=loss,
            train={"steps": 40, "log_every": 1, "eval_every": 0},
        )
        return sum(curve(tmp_path / name, "largest_load/layer_1")[-10:]) / 10

    unbalanced = largest_load("none", {}, {"balance": "none"})
    assert largest_load("loss", {}, {"balance_weight": 1.0}) < 0.8 * unbalanced
    assert largest_load("bias", {"balance_bias": True}, {"balance_bias_rate": 0.01}) < 0.8 * unbalanced


def test_a_model_folder_from_before_dropless_routing_keeps_its_capacity(tmp_path):
    released = Path(__file__).parents[2] / "released/0.1.0/stopped/experts"
    export_model(shutil.copytree(released, tmp_path / "run"), tmp_path / "model", format="megalm")
    settings = json.loads((path := tmp_path / "model/config.json").read_text())
    assert settings["model"].pop("capacity_factor") == 1.25
    path.write_text(json.dumps(settings))
    with open_model(tmp_path / "model") as stored:
        assert stored.config.capacity_factor == 1.25


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"loss": {"router_z_loss": 0.1}}, "means nothing without model.experts"),
        ({"model": {"experts": 4}, "loss": {"balance_bias_rate": 0}}, "without model.balance_bias"),
        (
            {"model": {"experts": 4, "balance_bias": True}, "loss": {"balance_weight": 1}},
            "unless loss.balance is",
        ),
        ({"model": {"experts": 4, "capacity_factor": 1}, "loss": {"balance": "global"}}, "cannot be global"),
        ({"loss": {"mtp_weight": 0.1}}, "means nothing without model.mtp_layers"),
        ({"optim": {"qk_clip": 10}}, "qk_clip"),
        ({"optim": {"name": "muon", "qk_clip": 10}, "model": {"qk_norm": True}}, "model.qk_norm would undo"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(tmp_path, sections, message):
    with pytest.raises(UserError, match=message):
        check_run(tiny(tmp_path, **sections), 1)


CLIPPED = {"optim": {"name": "muon", "qk_clip": 2.0}, "model": {"init_std": 0.2}}
ATTENTIONS = {
    "MHA": {},
    "GQA": {"kv_heads": 2},
    "MLA": {"arch": "llama", "kv_lora_rank": 12, "ffn_hidden": 48},
}


@pytest.mark.parametrize("keys", ATTENTIONS.values(), ids=ATTENTIONS)
def test_qk_clip_brings_exactly_the_heads_above_its_limit_down_to_it(tmp_path, keys):
    """With one layer and no learning, only the clip changes the logits of the same batch."""

    def measure(loop, results):
        (batch,), aux = loop.task.micro_batches(1), AuxOutputs("largest_scores")
        with torch.no_grad():
            loop.backend.model(batch["tokens"], aux=aux)
        results.append(aux["largest_scores"]["decoder", 1, "attention"].amax(0))

    def largest(name, limit):
        sections = {"model": keys | {"layers": 1, "dropout": 0}, "optim": {"lr": 0, "qk_clip": limit}}
        config = tiny(tmp_path / name, **merged(CLIPPED, sections, {"train": {"steps": 1}}))
        train(config, callbacks=[At([1], measure, results := [])], console=False)
        return results[0]

    free = largest("free", None)
    limit = float(free.median())
    assert_close(largest("clipped", limit), free.clamp(max=limit))
    assert curve(tmp_path / "clipped", "largest_attention_logit") == [pytest.approx(float(free.max()))]


@pytest.mark.parametrize(
    ("name", "tensor", "parallel"),
    [("MLA", 2, {"context": 2}), ("MHA", 1, {"pipeline": 2, "backend": "fsdp"})],
    ids=str,
)
def test_qk_clip_is_the_same_on_any_layout(tmp_path, name, tensor, parallel):
    sections = merged(
        SHORT, CLIPPED, {"model": ATTENTIONS[name], "train": {"global_batch": 7, "micro_batch": 2}}
    )
    run(tmp_path / "one", **sections)
    run(tmp_path / "many", 4, tensor, parallel=parallel, **sections)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert curve(tmp_path / "one", "largest_attention_logit")[0] > 2


@torch.no_grad()
def test_multi_token_prediction_equals_its_formula_on_each_document():
    keys = {"mtp_layers": 2, "positions": "none"}
    model, text = random_model(**keys), random_tokens(1, 15)
    objective = Objective(tiny("unused").model_copy(update={"model": ModelConfig(**SIZES | keys)}))
    batch = {"tokens": text[:, :-1], "labels": text[:, 1:], "starts": torch.tensor([[0, 6]])}

    def call(model, batch, **options):
        return model(batch["tokens"], None, Documents(batch["starts"], 14), labels=batch["labels"], **options)

    total = 0
    for tokens, labels in zip(
        batch["tokens"].split([6, 8], 1), batch["labels"].split([6, 8], 1), strict=True
    ):
        hidden = model.blocks[1](
            model.blocks[0](model.embedding.look_up(tokens), LayerContext()), LayerContext()
        )
        for depth, own in enumerate(model.mtp, 1):
            ahead = own.embedding_norm(model.embedding.look_up(tokens[:, depth:]))
            joined = torch.cat([ahead, own.hidden_norm(hidden[:, :-1])], 2) @ own.projection.weight.t()
            hidden = model.blocks[1 + depth](joined, LayerContext())
            logits = model.embedding.logits(own.output_norm(hidden))
            total += F.cross_entropy(logits[0], labels[0, depth:], reduction="sum")
    assert_close(objective.sums(call, model, batch)[1], total)
    assert objective.counts(batch) == [14, (5 + 7) + (4 + 6)]
