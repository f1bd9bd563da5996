"""Each open family is the model that transformers has, and is the same run on any layout."""

import dataclasses
import json
import random
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import mpu
from megalm.config import ModelConfig
from megalm.config.registry import registered
from megalm.convert import describe_export, export_model
from megalm.convert.folder import transformers_families
from megalm.families.place import Place
from megalm.nn.kv_cache import KVCache
from megalm.runtime.errors import RunFailed, UserError
from megalm.training.run import train
from tests.families import COMMON, FULL, OTHERS, PUBLISHED, SLIDING, YARN, opened, saved
from tests.models import SIZES, random_model, random_tokens
from tests.ranks import on_ranks
from tests.runs import assert_same_run, by_default, run, short_documents, tiny, traced_only
from tests.shared_data import REPO


def _close(actual, expected):
    assert (actual - expected).abs().max() <= 1e-5 * max(1.0, expected.abs().max())


@pytest.mark.parametrize("case", PUBLISHED | OTHERS)
def test_logits_loss_and_every_gradient_are_those_of_transformers(tmp_path, case):
    theirs, tokens = saved(tmp_path, case), random_tokens(2, 41)
    # In fp32, transformers' own rounding takes up most of the tolerance in linear attention's gradients.
    theirs.double().set_experts_implementation("eager")  # Its grouped matmul has no fp64.
    ours = opened(tmp_path).requires_grad_()
    logits = theirs(tokens[:, :-1]).logits
    _close(ours(tokens[:, :-1]), logits)
    loss = ours(tokens[:, :-1], labels=tokens[:, 1:]) / 80
    expected = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    _close(loss, expected)

    (loss + expected).backward()
    with torch.no_grad():  # Stored in the place of the weights, the gradients load under megalm's names.
        for parameter in theirs.parameters():
            parameter.copy_(parameter.grad if parameter.requires_grad else parameter)
    theirs.save_pretrained(tmp_path / "gradients")
    gradients = opened(tmp_path / "gradients")
    assert gradients.config.shape() == ours.config.shape()  # transformers saves its newer spelling.
    for name, parameter in ours.named_parameters():
        _close(parameter.grad, gradients.get_parameter(name))


@pytest.mark.parametrize("case", PUBLISHED)
@torch.no_grad()
def test_cached_generation_gives_the_tokens_of_transformers(tmp_path, case):
    theirs, tokens = saved(tmp_path, case), random_tokens(2, 9)
    expected = theirs.generate(
        tokens, attention_mask=torch.ones_like(tokens), do_sample=False, max_new_tokens=30, eos_token_id=None
    )
    ours, cache, new = opened(tmp_path), KVCache(3), tokens
    for step in range(30):
        cache = cache.to_static(40) if step == 8 else cache
        new = ours(new, cache=cache)[:, -1:].argmax(-1)
        tokens = torch.cat([tokens, new], 1)
    assert tokens.equal(expected)


@pytest.mark.parametrize("case", PUBLISHED | OTHERS)
def test_import_and_then_export_gives_back_the_same_tensors(tmp_path, case):
    saved(tmp_path / "theirs", case)
    assert export_model(tmp_path / "theirs", tmp_path / "ours", format="megalm")["logit_error"] < 1e-5
    assert export_model(tmp_path / "ours", tmp_path / "back")["logit_error"] < 1e-5
    back, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("back", "theirs"))
    assert_close(back, theirs, rtol=0, atol=0)
    assert json.loads((tmp_path / "back/config.json").read_text())["model_type"] == case.split()[-1]


# These change neither the weights nor what the model computes.
IDLE_FIELDS = {"initializer_range", "use_cache", "pretraining_tp", "classifier_dropout", "is_decoder"}
IDLE_FIELDS |= {"num_mtp_layers"}
# transformers' defaults for these describe no model that it can run.
REQUIRED = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "glm4_moe": {"head_dim": 8},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_each_field_of_transformers_config_is_read_and_has_its_default(tmp_path, kind):
    import transformers

    class Watched(dict):
        def get(self, key, default=None):
            read.add(key)
            return super().get(key, default)

    family, required, read = transformers_families()[kind], REQUIRED.get(kind, {}), set()
    theirs = transformers.AutoConfig.for_model(kind, **required)
    from_nothing = family.read_config(Watched(required), tmp_path)
    assert from_nothing.shape() == family.read_config(theirs.to_dict(), tmp_path).shape()
    family.read_config(Watched(required, use_sliding_window=True), tmp_path)
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    own = {field.name for field in dataclasses.fields(theirs) if not field.name.endswith("_token_id")}
    assert own - inherited - IDLE_FIELDS - set(family.idle) <= read


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping is 30.0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is softmax"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
        ("qwen3_next", {"layer_types": [SLIDING] * 3}, "layer_types is sliding_attention"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "top_k .7. is above the 6 experts"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3_text", {"query_pre_attn_scalar": "x"}, "query_pre_attn_scalar is 'x'"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters is"),
        ("olmo3", {"layer_types": [FULL]}, "an entry for each of the 3 layers"),
        ("olmo3", {"layer_types": [FULL, FULL, "linear_attention"]}, "layer_types is linear_attention"),
        ("olmo3", {"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000"),
        ("qwen2", {"use_sliding_window": False, "layer_types": [SLIDING] * 3}, "sliding_window is not set"),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 0.7}}, "rope_scaling.mscale is 0.7"),
        ("qwen3", {"rope_scaling": {"type": "longrope"}}, "rope_scaling.type is longrope"),
        ("mistral", {"layer_types": [FULL] * 3}, "layer_types is"),
        ("smollm3", {"no_rope_layers": [0, 1, 1]}, "no_rope_layers is"),
        ("smollm3", {"no_rope_layers": 4}, "no_rope_layers is 4"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "rope_scaling.type is longrope"),
        ("phi3", {"rope_scaling": YARN}, "rope_scaling is"),
        ("qwen3", {"rope_theta": None}, "rope_theta is None"),
        ("ernie4_5", {"use_bias": "x"}, "use_bias is 'x'"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv is 8.0"),
        ("starcoder2", {"use_bias": False}, "use_bias is False"),
        ("exaone4", {"layer_types": [FULL, SLIDING, SLIDING]}, "only full attention at regular intervals"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "topk_method is group_limited_greedy"),
        (
            "glm4_moe_lite",
            {"mlp_layer_types": None, "first_k_dense_replace": 2},
            "first_k_dense_replace is 2",
        ),
        ("minimax_m2", {"attn_type_list": [1, 0, 1]}, "attn_type_list is"),
        ("minimax_m2", {"use_qk_norm": False}, "use_qk_norm is False"),
        ("ernie4_5_moe", {"moe_layer_interval": 0}, "moe_layer_interval is 0"),
        ("gpt_neox", {"rotary_pct": 0.4}, "of which 3 would be rotated"),
    ],
)
def test_a_setting_that_megalm_cannot_follow_is_refused_by_name(tmp_path, case, changes, message):
    sizes = {"hidden_size": 32, "num_attention_heads": 4}
    with pytest.raises(UserError, match=message):
        transformers_families()[case].read_config(sizes | COMMON | PUBLISHED[case] | changes, tmp_path)


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [
        ({"arch": "llama", "qk_norm": True}, "as transformers' qwen3."),
        ({"arch": "llama", "qkv_bias": True}, "as transformers' llama."),
        ({"arch": "llama", "sliding_window": 8}, "as transformers' mistral."),
        ({"arch": "llama", "sliding_window": 8, "full_attention_every": 2}, "as transformers' ministral."),
        ({"arch": "llama", "rotary_fraction": 0.5}, "as transformers' phi3."),
        ({"arch": "qwen3", "qk_norm": False}, "as transformers' llama."),
        ({"arch": "qwen3", "qk_norm": False, "qkv_bias": True}, "as transformers' qwen2."),
        ({"arch": "gpt2", "positions": "rotary"}, "as transformers' gpt_neox."),
        ({"arch": "llama", "experts": 4}, "as transformers' mixtral."),
        ({"arch": "qwen3", "experts": 4}, "as transformers' qwen3_moe."),
        (
            {"arch": "qwen3_moe", "router_scores": "sigmoid", "balance_bias": True, "shared_experts": 1},
            "as transformers' glm4_moe.",
        ),
        ({"arch": "qwen3", "lora_rank": 2}, "as transformers' qwen3."),
        (
            {"arch": "qwen3", "bias": True},
            "it has model.bias=True, which transformers' qwen3 cannot express.",
        ),
        ({"arch": "olmo2", "positions": "alibi"}, "it has model.positions=alibi, which transformers' olmo2"),
        ({"arch": "gemma3_text", "attention_scale": 0.3}, "it has model.attention_scale=0.3, which"),
    ],
    ids=str,
)
def test_the_family_of_an_export_is_known_from_the_config(keys, outcome):
    assert outcome in describe_export(ModelConfig(**SIZES | keys))


@pytest.mark.parametrize("kind", PUBLISHED)
def test_the_defaults_of_a_family_are_valid_and_export_as_that_family(kind):
    for layers in (1, 12):
        config = ModelConfig(arch=kind, layers=layers, hidden=256, heads=4, vocab_size=271, max_positions=24)
        config.check_shape()
        assert f"as transformers' {kind}." in describe_export(config)


def test_the_manual_and_these_tests_have_every_family():
    page = (REPO / "docs/models.md").read_text()
    names = {
        name for cell in re.findall(r"^\| (`.*?) \|", page, re.MULTILINE) for name in re.findall(r"\w+", cell)
    }
    built_in = {name for name, part in registered("family").items() if part.is_built_in}
    assert built_in <= names
    assert built_in & transformers_families().keys() == {*PUBLISHED, "gpt2", "bart", "mbart"}
    assert {*FROM_SCRATCH, "llama"} == PUBLISHED.keys()


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_model_with_no_padding_token_gets_none_of_its_familys(kind):
    import transformers

    config = ModelConfig(arch=kind, **SIZES)
    assert transformers.AutoConfig.for_model(**config.family.write_config(config)).pad_token_id is None


def test_the_export_check_reads_past_the_original_context(tmp_path, monkeypatch):
    scaling = YARN | {"original_max_position_embeddings": 2**15, "attention_factor": 1.0}
    saved(tmp_path / "theirs", "qwen3", rope_scaling=scaling, max_position_embeddings=2**17, rope_theta=1e6)
    assert export_model(tmp_path / "theirs", tmp_path / "right", format="megalm")["logit_error"] < 1e-4
    monkeypatch.setattr("megalm.nn.positions.RoPE._unscaled_share", lambda self, x, _: (x > 1e-4).float())
    with pytest.raises(RunFailed, match="differ"):
        export_model(tmp_path / "theirs", tmp_path / "wrong", format="megalm")


def test_a_hybrid_whose_layers_all_have_linear_attention_passes_the_export_check(tmp_path):
    saved(tmp_path / "theirs", "qwen3_5_text", layer_types=["linear_attention"] * 3)
    assert export_model(tmp_path / "theirs", tmp_path / "ours", format="megalm")["logit_error"] < 1e-5


@pytest.mark.parametrize("positions", ["rotary", "rotary_pairs", "xpos"])
@torch.no_grad()
def test_a_spec_turns_off_any_kind_of_rope(positions):
    model, tokens = random_model(positions=positions), random_tokens(2, 12)
    model.specs = [spec._replace(rope=False) for spec in model.specs]
    assert_close(model(tokens), random_model(positions="none")(tokens))


def test_turning_off_a_familys_part_turns_off_its_settings():
    config = ModelConfig(arch="gemma3_text", sliding_window=None, positions="alibi", **SIZES)
    config.check_shape()
    assert config.windows == [None, None] and not config.changed("rotary_base", "window_rotary_base")
    assert (
        ModelConfig(**config.model_dump()).shape()
        == config.shape()
        == ModelConfig(**config.stated_shape()).shape()
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"arch": "llama", "yarn": True}, "yarn means nothing without model.rotary_original_positions"),
        ({"arch": "llama", "yarn_beta_fast": 8}, "yarn_beta_fast means nothing without model.yarn"),
        ({"no_rope_every": 2}, "no_rope_every means nothing where model.positions is learned"),
        (
            {"arch": "llama", "window_rotary_base": 5},
            "window_rotary_base means nothing without model.sliding_window",
        ),
        ({"sliding_window": 4, "full_attention_layers": [3]}, "names layer 3, and there are 2"),
        ({"arch": "olmo2", "parallel_residual": True}, "each choose a kind of block"),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig(**SIZES | keys).check_shape()


def test_any_box_of_a_tensor_that_is_fused_by_head_is_read_from_its_rows():
    draw, stored = random.Random(0), torch.arange(5 * 3 * 4 * 2).view(-1, 2)
    for _ in range(100):
        part, first = draw.randrange(3), draw.randrange(20)
        box = mpu.Box("w", (20, 2), (first, 1), (draw.randint(1, 20 - first), 1), (7, 0))
        place = Place("w", part=part, sizes=(4, 4, 4))
        expected = box.of_whole(stored.view(5, 3, 4, 2)[:, part].flatten(0, 1))
        assert place.read(box, stored.__getitem__).equal(expected)
        place.write(box, expected, written := torch.zeros_like(stored))
        assert written.sum() == expected.sum() and written[written > 0].equal(stored[written > 0])


@pytest.mark.parametrize(
    "keys", [{"norm_placement": "output"}, {"norm_placement": "both"}, {"parallel_residual": True}], ids=str
)
@torch.no_grad()
def test_transformer_xl_reads_a_text_alike_in_one_segment_and_in_two_with_any_block(keys):
    model = random_model(arch="transformer_xl", memory=12, attention_span=12, qk_norm="projection", **keys)
    tokens, empty = random_tokens(2, 12), model.empty_memory(2, "cpu")
    _, memory = model(tokens[:, :7], memory=empty)
    assert_close(model(tokens[:, 7:], memory=memory)[0], model(tokens)[:, 7:], atol=1e-4, rtol=1e-4)


WINDOWED = {"sliding_window": 5, "full_attention_every": 2}
FEW_EXPERTS = {"experts": 8, "top_k": 3, "expert_hidden": 12}
FROM_SCRATCH = {
    "qwen2": {"kv_heads": 2},
    "qwen3": {"kv_heads": 2, "yarn": True, "rotary_stretch": 2, "rotary_original_positions": 8},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"kv_heads": 2, **WINDOWED},
    "olmo2": {},
    "olmo3": {"kv_heads": 2, **WINDOWED},
    "smollm3": {"no_rope_every": 2},
    "gpt_neox": {},
    "mixtral": {"experts": 4, "expert_hidden": 16},
    "qwen3_moe": {**FEW_EXPERTS, "dense_layers": [1], "kv_heads": 2},
    "deepseek_v3": {
        **FEW_EXPERTS,
        "kv_lora_rank": 12,
        "q_lora_rank": 8,
        "expert_groups": 2,
        "mtp_layers": 2,
        "activation_dropout": 0.1,
    },
    "gpt_oss": {**FEW_EXPERTS, "kv_heads": 2, "sliding_window": 5},
    "qwen3_next": {**FEW_EXPERTS, "full_attention_every": 2, "linear_value_heads": 8},
    "qwen3_5_text": {"full_attention_layers": [1], "kv_heads": 2},
    "ministral": WINDOWED,
    "gemma": {"kv_heads": 2},
    "gemma2": {"sliding_window": 5, "attention_softcap": 0.05, "logit_softcap": 2},
    "phi3": {"kv_heads": 2, "sliding_window": 5},
    "glm": {"kv_heads": 2},
    "glm4": {},
    "seed_oss": {"kv_heads": 2},
    "exaone4": {**WINDOWED, "no_rope_every": 2},
    "ernie4_5": {"kv_heads": 2},
    "starcoder2": {"kv_heads": 2, "sliding_window": 5},
    "qwen2_moe": {**FEW_EXPERTS, "shared_expert_hidden": 20},
    "qwen3_5_moe_text": {**FEW_EXPERTS, "full_attention_every": 2},
    "olmoe": FEW_EXPERTS,
    "flex_olmo": FEW_EXPERTS,
    "deepseek_v2": {**FEW_EXPERTS, "kv_lora_rank": 12},
    "glm4_moe": {**FEW_EXPERTS, "first_dense_layers": 1, "qk_norm": True},
    "glm4_moe_lite": {**FEW_EXPERTS, "kv_lora_rank": 12, "q_lora_rank": 8},
    "dots1": FEW_EXPERTS,
    "minimax_m2": {**FEW_EXPERTS, "kv_heads": 2},
    "ernie4_5_moe": {**FEW_EXPERTS, "first_dense_layers": 1},
}
CHOSEN = by_default(FROM_SCRATCH, "gemma3_text", "olmo3", "gpt_neox", "deepseek_v3", "gpt_oss", "qwen3_next")
LEGS = [
    {"tensor": 2, "sequence": True, "pipeline": 2},
    {"tensor": 2, "context": 2, "backend": "fsdp"},
    {"tensor": 2},
]
EXPERT_LEGS = [
    {"tensor": 2, "sequence": True, "expert": 2},
    {"tensor": 2, "context": 2},
    {"tensor": 1, "context": 2, "expert": 2, "backend": "fsdp"},
    {"tensor": 1, "pipeline": 2, "expert": 2},
]


@pytest.mark.parametrize("kind", CHOSEN)
def test_a_run_with_packed_documents_moves_through_every_axis_and_exports(tmp_path, kind):
    sections = {
        "model": {"arch": kind, "ffn_hidden": 48, **CHOSEN[kind]},
        "data": short_documents(tmp_path),
    }
    legs = EXPERT_LEGS if "experts" in CHOSEN[kind] else LEGS
    steps = {"steps": 2 * len(legs), "eval_every": 2 * len(legs), "eval_samples": 3, "micro_batch": 2}
    run(tmp_path / "one", train=steps, **sections)
    for number, parallel in enumerate(legs, 1):
        train = steps | {"stop_at": 2 * number}
        run(tmp_path / "many", 4, parallel["tensor"], parallel=parallel, train=train, **sections)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert export_model(tmp_path / "many", tmp_path / "out")["logit_error"] < 1e-5


def _train_compiled(config):
    with traced_only() as graphs:
        train(config)
        return len(graphs)


@pytest.mark.slow
def test_the_parts_compile_once_for_each_kind_of_layer(tmp_path):
    """The sequences are long enough that the window's attention runs block by block."""
    model = {
        "arch": "gemma3_text",
        "layers": 4,
        "qk_norm": "projection",
        "rotary_fraction": 0.5,
        "no_rope_every": 2,
    }
    sections = {"model": model | WINDOWED | {"dropout": 0}, "data": {"seq_len": 160}}
    steps = {"steps": 3, "global_batch": 2, "eval_every": 0}
    run(tmp_path / "eager", train=steps, **sections)
    config = tiny(tmp_path / "compiled", train=steps | {"compile": True}, parallel={"tensor": 2}, **sections)
    assert on_ranks(2, _train_compiled, config) == [2, 2]
    assert_same_run(tmp_path / "compiled", tmp_path / "eager")
