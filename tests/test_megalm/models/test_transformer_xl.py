"""Relative attention, and memory that is the same on any layout."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import megalm as package
import mpu
from megalm.models import GPT2Model
from megalm.nn.kv_cache import KVCache
from megalm.runtime.errors import UserError
from tests.models import XL, random_model, random_tokens
from tests.naive_xl import naive_xl
from tests.ranks import on_ranks
from tests.runs import OTHER_TEXT, SHARDED, TEXT, assert_same_run, curve, failure, run, step_folder, tensors

SECTIONS = {
    "model": {"arch": "transformer_xl", "memory": 20, "attention_span": 24},
    "data": {"document": "paragraph"},
}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def _whole_weights(model):
    boxes = [(name, box) for name, placement in mpu.shard_map(model).items() for box in placement.boxes]
    return {
        box.name: box.of_local(model.get_parameter(name)).detach().clone().requires_grad_()
        for name, box in boxes
    }


def _equals_the_formula(span, tokens, memory, logits, gradients):
    model = random_model(**XL | {"attention_span": span})
    assert_close(model(tokens, memory=memory)[0], logits, **CLOSE)
    model(tokens, labels=tokens, memory=memory)[0].backward()
    for name, placement in mpu.shard_map(model).items():
        for box in placement.boxes:
            assert_close(
                box.of_local(model.get_parameter(name).grad),
                box.of_whole(gradients[box.name]),
                atol=1e-3,
                rtol=1e-3,
            )


@pytest.mark.parametrize(("span", "remembered", "tensor"), [(12, 5, 1), (3, 9, 2), (50, 0, 4)])
def test_logits_and_gradients_equal_the_formula(span, remembered, tensor):
    weights, tokens = _whole_weights(random_model(**XL)), random_tokens(2, 7)
    memory = list(torch.randn(2, 2, remembered, 32))
    logits, _ = naive_xl(weights, 4, span, tokens, memory)
    F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="sum").backward()
    gradients = {name: weight.grad for name, weight in weights.items()}
    on_ranks(tensor, _equals_the_formula, span, tokens, memory, logits.detach(), gradients, tensor=tensor)


@pytest.mark.parametrize("size", [0, 3, 7, 20])
def test_the_memory_is_the_last_inputs_whatever_the_segment_length(size):
    model, tokens = random_model(**XL | {"memory": size}), random_tokens(2, 14)
    memory = model.empty_memory(2, tokens.device)
    for segment in tokens.split(7, 1):
        _, memory = model(segment, memory=memory)
    assert_close(memory[0], model.embedding.look_up(tokens)[:, 14 - min(size, 14) :])


@torch.no_grad()
def _segments_agree():
    model, tokens = random_model(GPT2Model, **XL), random_tokens(2, 12)
    whole, *last = model(tokens)
    assert [tuple(states.shape) for states in last] == [(2, 12, 32)] * 3
    for length in (4, 1):
        mems, pieces = [], []
        for segment in tokens.split(length, 1):
            logits, *mems = model(segment, None, torch.ones(1, 1, length, length).tril(), *mems)
            pieces.append(logits)
        assert_close((torch.cat(pieces, 1), mems), (whole, last), **CLOSE)
    decoder, cache = random_model(**XL), KVCache(2)
    assert_close(torch.cat([decoder(token, cache=cache) for token in tokens.split(1, 1)], 1), whole, **CLOSE)


@pytest.mark.parametrize("tensor", [1, 2])
def test_one_segment_equals_several_and_token_by_token_decoding(tensor):
    on_ranks(tensor, _segments_agree, tensor=tensor)


@pytest.fixture(scope="session")
def xl_reference(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("xl"), **SECTIONS)
    return folder


LAYOUTS = {
    "tp2 x dp2": (4, 2, {"train": {"micro_batch": 3, "recompute": True}}),
    "dp3 with a filler": (3, 1, {"train": {"micro_batch": 2, "eval_batch": 1}}),
    "fsdp": (4, 2, {**SHARDED["fsdp"], "train": {"recompute": True, "recompute_layers": 2}}),
    "zero2": (4, 2, {**SHARDED["zero2"], "deepspeed": {"recompute": True}}),
    "zero3": (2, 1, SHARDED["zero3"]),
}


@pytest.mark.parametrize(("ranks", "tensor", "sections"), LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_same_run_and_memory(xl_reference, tmp_path, ranks, tensor, sections):
    run(tmp_path, ranks, tensor, **SECTIONS, **sections)
    assert_same_run(tmp_path, xl_reference)
    assert_close(tensors(tmp_path, "task"), tensors(xl_reference, "task"), atol=1e-3, rtol=1e-3)


def test_memory_survives_a_resume_and_is_kept_from_validation(xl_reference, tmp_path):
    for stop_at in (1, None):
        run(tmp_path / "same", train={"stop_at": stop_at}, **SECTIONS)
    assert_same_run(tmp_path / "same", xl_reference, tolerance=0)
    run(tmp_path / "moved", 4, 2, train={"stop_at": 7, "eval_every": 3}, **SECTIONS, **SHARDED["fsdp"])
    run(tmp_path / "moved", 3, train={"eval_every": 0}, **SECTIONS)
    assert curve(tmp_path / "moved") == pytest.approx(curve(xl_reference), rel=1e-4)


def test_training_reads_each_row_on_with_attention_within_documents(tmp_path):
    documents = [bytes(range(97, 97 + n)) + b"." * n for n in (3, 11, 2, 17, 6, 9)]
    (tmp_path / "lines.txt").write_bytes(b"\n".join(documents))
    data = {"train": str(tmp_path / "lines.txt"), "document": "line", "split": None, "seq_len": 8}
    model = {**XL, "dropout": 0, "init_std": 0.3}
    run(tmp_path / "run", model=model, data=data, train={"global_batch": 1, "steps": 12}, optim={"lr": 0})
    weights, losses = tensors(tmp_path / "run"), []
    for document in documents:  # Alone, and with no memory.
        ids = torch.tensor([[*document, 256]])
        logits, _ = naive_xl(weights, 4, 12, ids[:, :-1], torch.zeros(2, 1, 0, 32))
        losses += F.cross_entropy(logits[0], ids[0, 1:], reduction="none").tolist()
    assert curve(tmp_path / "run") == pytest.approx(
        [sum(losses[n : n + 8]) / 8 for n in range(0, 96, 8)], rel=1e-4
    )


def test_another_batch_or_a_skipped_step_empties_the_memory(xl_reference, tmp_path):
    branch = {"resume_from": str(step_folder(xl_reference, 20))}
    run(tmp_path / "batch", run=branch, train={"global_batch": 4, "steps": 21}, **SECTIONS)
    run(tmp_path / "skipped", run=branch, train={"skip_steps": [21], "steps": 22}, **SECTIONS)
    for name in ("batch", "skipped"):
        memory = tensors(tmp_path / name, "task")["memory"]
        assert not memory[:, :, :4].any() and memory[:, :, 4:].any(3).all()


def test_eval_and_generate_use_the_memory(xl_reference):
    model, text = package.load(xl_reference), Path(OTHER_TEXT).read_text()[:70]
    ids = torch.tensor([list(text.encode())])
    memory, total = list(torch.zeros(2, 1, 0, 32)), 0
    for inputs, labels in zip(ids[:, :-1].split(16, 1), ids[0, 1:].split(16), strict=True):
        logits, states = naive_xl(tensors(xl_reference), 4, 24, inputs, memory)
        memory, total = (
            [layer[:, -20:] for layer in states],
            total + F.cross_entropy(logits[0], labels, reduction="sum"),
        )
    assert model.perplexity(text)["perplexity"] == pytest.approx(math.exp(total / 69), rel=1e-4)
    logits, _ = naive_xl(tensors(xl_reference), 4, 24, ids, torch.zeros(2, 1, 0, 32))
    assert model.generate(text, greedy=True, max_new_tokens=1) == chr(logits[0, -1].argmax())
    with pytest.raises(UserError, match="Prompt 2 cannot be empty"):
        model.generate(["a", ""])


def test_data_that_memory_cannot_follow_is_refused(tmp_path):
    model = SECTIONS["model"]
    assert "go on from step to step" in failure(UserError, tmp_path, model=model, data={"samples": "packed"})
    assert "remove the weights" in failure(
        UserError, tmp_path, model=model, data={"train": [{"path": TEXT, "weight": 1}]}
    )
