"""The options of the one block, against dense formulas and on several layouts."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mpu
from megalm.config import ModelConfig, load_config
from megalm.families.llama import Llama
from megalm.models import Decoder
from megalm.nn import AttentionMask, LayerContext
from megalm.nn.kv_cache import KVCache
from megalm.runtime.errors import UserError
from tests.models import VARIANTS, random_model, random_tokens, random_transformers
from tests.ranks import on_ranks
from tests.runs import SHARDED, assert_same_run, run, tiny
from tests.shared_data import REPO


def _cached_equals_full():
    tokens = random_tokens(3, 20)
    for keys in VARIANTS.values():
        model, padding = random_model(**keys).requires_grad_(False), [0, 2, 5]
        for cache, pads in ((KVCache(2), [0] * 3), (KVCache(2, torch.tensor(padding)), padding)):
            stepped = torch.cat([model(part, cache=cache) for part in tokens.split([6, 3, *[1] * 11], 1)], 1)
            for row, pad in enumerate(pads):
                assert_close(stepped[row, pad:], model(tokens[row : row + 1, pad:])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tensor", [1, 2])
def test_cached_decoding_equals_a_full_pass_under_every_position_scheme(tensor):
    on_ranks(tensor, _cached_equals_full, tensor=tensor)


def test_alibi_has_the_slopes_of_bloom():
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    for heads in (4, 6, 12):
        scheme = random_model(positions="alibi", heads=heads, hidden=24).embedding.positions
        ours = scheme.metadata(torch.arange(5).view(1, 5), 5, AttentionMask(), None).mask.dense[0]
        theirs = build_alibi_tensor(torch.ones(1, 5), heads, torch.float32) + torch.full(
            (5, 5), -math.inf
        ).triu(1)
        assert_close(ours.softmax(-1), theirs.softmax(-1))


def test_sinusoids_tell_256_from_257_in_bf16():
    scheme = random_model(positions="sinusoidal").to(torch.bfloat16).embedding.positions
    table = scheme.embed(torch.zeros(1, 2, 32, dtype=torch.bfloat16), torch.tensor([[256, 257]]))[0]
    angles = [257 / 10000 ** (2 * n / 32) for n in range(16)]
    assert_close(table[1], torch.tensor([*map(math.sin, angles), *map(math.cos, angles)]).bfloat16())
    assert not torch.equal(*table)


def test_squared_relu():
    layer, x = random_model(activation="relu2").blocks[0].feed_forward, torch.randn(3, 32)
    inner = F.linear(x, layer.up.weight, layer.up.bias).clamp(min=0) ** 2
    assert_close(layer(x, LayerContext()), F.linear(inner, layer.output.weight, layer.output.bias))


def test_query_key_norm_is_that_of_qwen3():
    theirs = random_transformers(
        "qwen3", num_key_value_heads=2, head_dim=8, intermediate_size=48, rms_norm_eps=1e-5
    )
    model, weights = random_model(**VARIANTS["llama"]), theirs.state_dict()
    for name, placement in mpu.shard_map(model).items():
        for box in placement.boxes:
            stored = Llama().place(box.name, model.config)
            box.of_local(model.get_parameter(name).detach()).copy_(weights[stored.name])
    assert_close(model(random_tokens(2, 9)), theirs(random_tokens(2, 9)).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("variant", "backends"), [("llama", ["fsdp", "zero3"]), ("alibi", ["zero2"]), ("sinusoidal", ["fsdp"])]
)
def test_each_option_keeps_the_promise(tmp_path, variant, backends):
    model, train = VARIANTS[variant] | {"ffn_hidden": 48}, {"steps": 8}
    run(tmp_path / "one", model=model, train=train)
    for backend in backends:
        run(tmp_path / backend, 4, 2, model=model, train=train, **SHARDED[backend])
        assert_same_run(tmp_path / backend, tmp_path / "one")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"kv_heads": 3}, "kv_heads .3. must divide"),
        ({"rotary_base": 500}, "rotary_base means nothing"),
        ({"memory": 8}, "memory means nothing"),
        ({"arch": "llama", "head_size": 5}, "pairs of features"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, words):
    with pytest.raises(UserError, match=words):
        tiny("unused", model=keys)


def test_an_architecture_only_changes_defaults():
    config = ModelConfig(arch="llama", hidden=4096, bias=True)
    assert (config.norm, config.bias, config.ffn_size, config.dropout) == ("rms", True, 11008, 0)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt2_124m", 0.1244),
        ("gpt2_345m", 0.3548),
        ("gpt2_1.5b", 1.558),
        ("llama_1b", 1.2),
        ("llama_7b", 6.88),
        ("llama3_8b", 8.03),
        ("qwen3_0.6b", 0.596),
        ("qwen3_30b_a3b", 30.5),
    ],
)
def test_the_shipped_configs_have_their_sizes(name, billions):
    config = load_config(REPO / f"configs/{name}.yaml")
    vocabularies = {"gpt2": 50257, "llama": 49152, "llama3": 128256, "qwen3": 151936}
    config = config.replace(
        "model", vocab_size=vocabularies[name.split("_")[0]], max_positions=config.data.seq_len
    )
    with torch.device("meta"):
        assert Decoder(config.model).parameter_count / 1e9 == pytest.approx(billions, rel=0.01)
