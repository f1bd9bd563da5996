"""Sliding windows by layer: against transformers, with a KV cache, and in the export check."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import megalm
from megalm.config import ModelConfig, registry
from megalm.families.llama import Llama
from megalm.models import layer_specs
from megalm.nn import AttentionMask
from megalm.nn.kv_cache import KVCache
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
    theirs.load_state_dict({Llama().place(name).name: weight for name, weight in whole_weights(ours).items()})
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
