"""Packed documents on flash attention's kernel. The CPU has none, so a plain one stands under that operator."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from megalm.nn.attention_kernels import has_flash_by_document
from megalm.nn.masks import Documents
from megalm.tasks.causal_lm import CausalLMTask, _document_starts
from megalm.training.run import train
from tests.flash import plain_flash
from tests.models import VARIANTS, random_model, random_tokens
from tests.ranks import device, on_ranks
from tests.runs import assert_same_run, curve, run, short_documents, tiny, traced_only

DOCUMENTS = Documents(torch.tensor([[0, 3, 4, 12], [0, 12, 12, 12]]), 12)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.booleans(), min_size=8, max_size=8), min_size=1, max_size=3))
def test_starts_bounds_and_mask_tell_the_same_documents(begins):
    numbers = np.cumsum([[False, *row] for row in begins], 1)
    documents = Documents(torch.from_numpy(_document_starts(numbers)), 9)
    assert np.array_equal(documents.to_dense()[:, 0], np.tril(numbers[:, :, None] == numbers[:, None]))
    firsts = np.flatnonzero([[True, *row] for row in begins])
    assert documents.with_cu_seqlens().cu_seqlens.unique_consecutive().tolist() == [*firsts, numbers.size]


def _loss_and_gradients(model):
    tokens = random_tokens(2, 12)
    loss = model(tokens, None, DOCUMENTS, labels=tokens, keys=torch.arange(2), step_key=torch.tensor(0))
    return loss, *torch.autograd.grad(loss, model.parameters())


@pytest.mark.parametrize(
    ("keys", "fused"),
    [
        ({}, True),
        (VARIANTS["llama"], True),
        ({"lora_rank": 2}, True),
        ({"sliding_window": 3, "full_attention_every": 2}, True),
        ({"sliding_window": 3, "prompts": 2, "prompt_hidden": 4}, False),
        ({"positions": "alibi"}, False),
        ({"positions": "relative_capped"}, False),
        ({"prompts": 2, "prompt_hidden": 4}, False),
        ({"dropout": 0.1}, False),
    ],
    ids=str,
)
def test_the_kernel_takes_the_masks_place_where_nothing_else_reads_it(keys, fused):
    model = random_model(**keys).train()
    wanted = _loss_and_gradients(model)
    with plain_flash() as calls:
        assert_close(_loss_and_gradients(model), wanted, atol=2e-4, rtol=1e-4)
    assert calls.count(24) == 2 * fused


def test_a_wrong_kernel_is_noticed_and_not_used(caplog):
    model = random_model()
    wanted = _loss_and_gradients(model)
    with plain_flash(error=0.1), mock.patch.object(logging.getLogger("megalm"), "propagate", True):
        assert_close(_loss_and_gradients(model), wanted, atol=0, rtol=0)
    assert "wrong results" in caplog.text


def _train_on_the_kernel(config):
    # With no spare room, the number of cu_seqlens changes from step to step.
    with (
        mock.patch.object(CausalLMTask, "_document_slots", 2),
        plain_flash() as calls,
        traced_only() as graphs,
    ):
        train(config)
    assert len(graphs) == 1
    return len(calls)


@pytest.mark.slow
def test_a_compiled_and_split_run_on_the_kernel_is_that_of_the_mask(tmp_path):
    sections = {"model": {"dropout": 0}, "data": short_documents(tmp_path)}
    run(tmp_path / "mask", **sections, train={"eval_every": 0})
    split = {"parallel": {"context": 2}, "train": {"compile": True, "eval_every": 0}}
    assert min(on_ranks(2, _train_on_the_kernel, tiny(tmp_path / "kernel", **sections, **split))) > 20
    assert_same_run(tmp_path / "kernel", tmp_path / "mask")


def _has_the_kernel(dtype):
    return has_flash_by_document(device(), dtype, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpus_kernel_tracks_the_mask(tmp_path, compiled):
    assert on_ranks(1, _has_the_kernel, torch.bfloat16, backend="nccl") == [True]
    sections = {"model": {"dropout": 0}, "data": short_documents(tmp_path)}
    run(tmp_path / "cpu", **sections)
    run(tmp_path / "gpu", backend="nccl", train={"precision": "bf16", "compile": compiled}, **sections)
    assert curve(tmp_path / "gpu") == pytest.approx(curve(tmp_path / "cpu"), rel=0.02)


def test_only_the_layers_with_a_window_take_flash_attention_without_documents():
    model = random_model(**VARIANTS["llama"], sliding_window=5, full_attention_every=2).train()

    def loss_and_gradients():
        loss = model(random_tokens(2, 12), labels=random_tokens(2, 12))
        return loss, *torch.autograd.grad(loss, model.parameters())

    expected = loss_and_gradients()
    with plain_flash() as calls:
        assert has_flash_by_document(torch.device("cpu"), torch.float32, 8)
        calls.clear()
        assert_close(loss_and_gradients(), expected, atol=1e-4, rtol=1e-4)
    assert calls == [24]
