"""Sliding windows by layer: against transformers, with a KV cache, and in the export check."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import megalm
from megalm.config import ModelConfig, registry
from megalm.families.llama import Llama
from megalm.models import layer_specs
from megalm.nn import AttentionMask, fused_attention
from megalm.nn.kv_cache import KVCache
from megalm.nn.masks import Documents
from megalm.nn.score_kernels import Softmax, attention_probabilities
from megalm.runtime.errors import RunFailed
from tests.models import random_model, random_tokens, random_transformers, whole_weights

WINDOWED = {"sliding_window": 5, "full_attention_every": 2}


def test_the_config_resolves_to_a_window_for_each_layer():
    specs = layer_specs(ModelConfig(layers=5, sliding_window=7, full_attention_every=4))
    assert [spec.window for spec in specs] == [7, 7, 7, None, 7]


@torch.no_grad()
def test_windows_by_layer_give_the_logits_of_transformers():
    ours = random_model(arch="llama", kv_heads=2, norm_eps=1e-6, **WINDOWED)
    kinds = ["sliding_attention", "full_attention"]
    sizes = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
    theirs = random_transformers("ministral", sliding_window=5, layer_types=kinds, **sizes)
    theirs.load_state_dict(
        {Llama().place(name, ours.config).name: weight for name, weight in whole_weights(ours).items()}
    )
    tokens = random_tokens(2, 20)
    assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("keys", [{"arch": "llama", "kv_heads": 2}, {"positions": "alibi"}], ids=str)
@torch.no_grad()
def test_dynamic_and_static_caches_honour_the_window(keys):
    model, tokens, cache = random_model(**keys, **WINDOWED), random_tokens(2, 16), KVCache(2)
    logits = [model(piece, cache=cache) for piece in tokens[:, :12].split([7, 3, 1, 1], 1)]
    cache = cache.to_static(20)
    logits += [model(piece, cache=cache) for piece in tokens[:, 12:].split(1, 1)]
    assert_close(torch.cat(logits, 1), model(tokens), atol=1e-4, rtol=1e-4)


def test_a_kernel_declines_a_mask_with_a_field_that_it_does_not_know():
    assert AttentionMask(window=3).uses_only("documents", "window")
    assert not AttentionMask(window=3).uses_only("documents")


def test_the_export_check_reads_past_a_wrong_window(tmp_path):
    class WronglyWindowed(Llama):
        defaults = Llama.defaults | {"sliding_window": 64}

    random_transformers("llama", max_position_embeddings=128).save_pretrained(tmp_path / "theirs")
    with (
        mock.patch.dict(
            registry._parts, {("family", "llama"): registry.Part("family", "llama", WronglyWindowed)}
        ),
        pytest.raises(RunFailed, match="differ"),
    ):
        megalm.export_model(tmp_path / "theirs", tmp_path / "ours", format="megalm")


@pytest.mark.parametrize("window", [1, 7, 128, 150])
@pytest.mark.parametrize("kind", ["causal", "documents", "bias"])
def test_attention_by_blocks_is_the_dense_formula(window, kind):
    torch.manual_seed(0)
    for length in (151, 257, 400):
        qkv = [torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, 2, 2)]
        documents = Documents(torch.tensor([[0, 40, 140], [0, 129, length]]), length)
        bias = AttentionMask().apply(torch.randn(1, 4, length, length)).requires_grad_()
        mask = AttentionMask(
            bias if kind == "bias" else None, documents if kind == "documents" else None, window
        )
        found = fused_attention(*qkv, mask, 0.0, 0.3)
        expected = attention_probabilities(*qkv[:2], mask, 0.3, Softmax()) @ qkv[2].repeat_interleave(2, 1)
        inputs, weights = qkv + [bias] * (kind == "bias"), torch.randn_like(found)
        results = [(y, *torch.autograd.grad(y, inputs, weights)) for y in (found, expected)]
        assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_work_of_a_window_is_linear_in_the_length():
    def scores(length):
        x = torch.zeros(1, 1, length, 8)
        with mock.patch.object(
            F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention
        ) as kernel:
            fused_attention(x, x, x, AttentionMask(window=256), 0.0, 1.0)
        return sum(call.args[0].shape[2] * call.args[1].shape[2] for call in kernel.call_args_list)

    assert scores(1024) <= 2 * 256 * 1024 and scores(8192) <= 2 * 256 * 8192


@torch.no_grad()
def test_a_layer_with_a_window_caches_little_more_than_that():
    model, tokens = random_model(arch="llama", **WINDOWED), random_tokens(2, 260)
    padding, cache = torch.tensor([0, 3]), KVCache(2, torch.tensor([0, 3]))
    logits = [model(piece, cache=cache) for piece in tokens[:, :240].split([200] + [1] * 40, 1)]
    assert cache.layers[0]._buffer.shape[3] < 30 and cache.layers[1]._buffer.shape[3] >= 240
    for piece in tokens[:, 240:].split(10, 1):  # The second static cache is made from the first.
        cache = cache.to_static(272)
        logits += [model(token, cache=cache) for token in piece.split(1, 1)]
    assert [layer._buffer.shape[3] for layer in cache.layers] == [16, 272]
    for row, skipped in enumerate(padding):
        expected = model(tokens[row : row + 1, skipped:])[0]
        assert_close(torch.cat(logits, 1)[row, skipped:], expected, atol=1e-4, rtol=1e-4)


def test_the_flops_count_the_keys_in_a_window():
    full, windowed = (random_model(**keys).flops_per_token(24) for keys in ({}, WINDOWED))
    assert full - windowed == 3 * 4 * 32 * (24 - 5)
