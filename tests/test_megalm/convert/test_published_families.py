"""The families' folders as they are published: quantized, multimodal, with extra layers and with extra fields."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from megalm.convert import export_model
from megalm.convert.choice import nearest_family
from megalm.convert.folder import family_of, text_settings, transformers_families
from megalm.families.sparse import SparseLlama
from megalm.runtime.errors import RunFailed, UserError
from tests.families import opened, saved, saved_as_multimodal
from tests.models import random_tokens
from tests.runs import run, tensors

# The last three are the hub's files. A language model wrote the others from memory, so they may lack a field.
CONFIGS = json.loads(Path(__file__).with_name("published_configs.json").read_text())
WEIGHTS = "model.safetensors"
BLOCK = (5, 7)  # It divides no matrix, and no rank's shard starts where a block does.


def _settings(folder):
    return json.loads((folder / "config.json").read_text())


def _edit(folder, weights=None, **settings):
    (folder / "config.json").write_text(json.dumps(_settings(folder) | settings))
    if weights is not None:
        save_file(weights, folder / WEIGHTS)


def _assert_same_logits(folder, theirs):
    tokens = random_tokens(2, 12)
    assert_close(opened(folder)(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_is_read_without_a_warning_and_written_back(name, caplog):
    import transformers

    def as_transformers_reads(settings):
        theirs = transformers.AutoConfig.for_model(**copy.deepcopy(settings)).to_dict()
        return family.read_config(text_settings(theirs), path).shape()

    path, settings = Path(name), text_settings(CONFIGS[name])
    family = family_of(settings, path)
    config = family.read_config(settings, path)
    family.check_fields(settings, path)
    assert not caplog.records
    choice = nearest_family(config)
    assert (choice.family.model_type, choice.lost) == (family.model_type, [])
    written = family.write_config(config)
    assert as_transformers_reads(CONFIGS[name]) == as_transformers_reads(written) == config.shape()


@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "gemma3_text", "gpt2", "llama", "bart", "mbart"])
def test_an_unknown_field_is_refused_by_name_or_warned_of_in_the_first_families(kind, caplog):
    family, path = transformers_families()[kind], Path("config.json")
    family.check_fields({"switched_off": False, "unset": None, "_private": 1, "image_token_id": 5}, path)
    assert not caplog.records
    if kind in ("gpt2", "llama", "bart", "mbart"):
        family.check_fields({"new_trick": 2}, path)
        assert f"has new_trick, which megalm does not know for {kind}" in caplog.text
    else:
        with pytest.raises(UserError, match=f"has new_trick, which megalm does not know for {kind}"):
            family.check_fields({"new_trick": 2}, path)


def test_an_unknown_field_inside_the_rope_settings_is_refused_by_name():
    families, linear = transformers_families(), {"rope_type": "linear", "factor": 2.0, "new_trick": 2}
    with pytest.raises(UserError, match=r"has rope_scaling\.new_trick, which"):
        families["qwen3"].check_fields({"rope_scaling": linear}, Path())
    with pytest.raises(UserError, match=r"has rope_parameters\.full_attention\.new_trick, which"):
        families["olmo3"].check_fields({"rope_parameters": {"full_attention": linear}}, Path())


def _as_fp8(weights, scales_as_bytes=False):
    """Replace the projections by random FP8 ones. Return the stored tensors, and what transformers unpacks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, unpacked = dict(weights), dict(weights)
    for name, weight in weights.items():
        if "_proj" in name and weight.dim() > 1:
            rows, columns = weight.shape[-2:]
            padded = F.pad(weight * 64, (0, -columns % BLOCK[1], 0, -rows % BLOCK[0])).to(torch.float8_e4m3fn)
            grid = (*weight.shape[:-2], padded.shape[-2] // BLOCK[0], padded.shape[-1] // BLOCK[1])
            scales = (
                torch.randint(119, 123, grid).byte() if scales_as_bytes else (torch.rand(grid) + 0.5) / 64
            )
            stored |= {name: padded[..., :rows, :columns].contiguous(), f"{name}_scale_inv": scales}
            whole = Fp8Dequantize(None)._dequantize_one(
                padded, scales, torch.float32
            )  # It needs whole blocks.
            unpacked[name] = whole[..., :rows, :columns].contiguous()
    return stored, unpacked, {"quant_method": "fp8", "weight_block_size": BLOCK}


def _as_mxfp4(weights):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, unpacked = dict(weights), dict(weights)
    for name, weight in weights.items():
        if name.endswith("_proj"):
            experts, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            scales = torch.randint(120, 124, blocks.shape[:3]).byte()
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=weight.dtype)
    return stored, unpacked, {"quant_method": "mxfp4"}


QUANTIZED = {
    "fp8": ("deepseek_v3", {"num_hidden_layers": 2}, _as_fp8),
    "stacked fp8 with E8M0 scales": ("qwen3_moe", {"stacked": True}, lambda weights: _as_fp8(weights, True)),
    "mxfp4": ("gpt_oss", {"intermediate_size": 96, "num_hidden_layers": 2}, _as_mxfp4),
}


def _quantized(tmp_path, case):
    """A quantized folder in bf16, and one in fp32 with the same values."""
    kind, changes, quantize = QUANTIZED[case]
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    for folder in (packed, plain):
        saved(folder, kind, **changes)
    weights = {name: weight.bfloat16() for name, weight in load_file(plain / WEIGHTS).items()}
    stored, unpacked, quantization = quantize(weights)
    _edit(packed, stored, quantization_config=quantization)
    _edit(plain, {name: weight.float() for name, weight in unpacked.items()})
    return packed, plain


@pytest.mark.parametrize("case", QUANTIZED)
def test_quantized_weights_are_unpacked_as_by_transformers_and_exported_as_bf16(tmp_path, case):
    packed, plain = _quantized(tmp_path, case)
    assert_close(opened(packed).state_dict(), expected := opened(plain).state_dict(), rtol=0, atol=0)
    facts = export_model(packed, tmp_path / "ours", format="megalm")
    assert facts["dtype"] == "bfloat16" and facts["logit_error"] < 1e-5
    assert export_model(packed, tmp_path / "back")["logit_error"] < 1e-5
    assert "quantization_config" not in _settings(tmp_path / "back")
    rounded = {name: tensor.bfloat16().float() for name, tensor in expected.items()}
    assert_close(opened(tmp_path / "back").state_dict(), rounded, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["fp8", "mxfp4"])
def test_tensor_and_expert_ranks_each_unpack_their_own_shards(tmp_path, case):
    packed, plain = _quantized(tmp_path, case)
    sections = {"train": {"steps": 1, "eval_every": 0}, "optim": {"lr": 1e-12, "warmup_steps": 0}}

    def starting_from(folder):
        return {"init_from": str(folder), "vocab_size": 271}

    run(tmp_path / "one", model=starting_from(plain), **sections)
    run(tmp_path / "many", 4, 2, model=starting_from(packed), parallel={"expert": 2}, **sections)
    assert_close(tensors(tmp_path / "many"), tensors(tmp_path / "one"), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "fp8", "weight_block_size": [4, 4]}, "do not fit the quantized tensor"),
        ({"quant_method": "fp8", "weight_block_size": 5}, "weight_block_size is 5"),
        ({"quant_method": "awq"}, r"quantized \(awq\)"),
        ({"quant_method": "mxfp4"}, "is quantized"),
        (None, "is quantized"),
    ],
    ids=str,
)
def test_quantized_weights_that_the_config_does_not_describe_are_refused(tmp_path, quantization, message):
    saved(tmp_path, "qwen3", num_hidden_layers=1)
    _edit(tmp_path, _as_fp8(load_file(tmp_path / WEIGHTS))[0], quantization_config=quantization)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("kind", "extra", "key"),
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight", "num_nextn_predict_layers"),
        ("qwen3_5_text", "mtp.fc.weight", "mtp_num_hidden_layers"),
        ("ernie4_5_moe", "model.mtp_linear_proj.0.weight", "num_nextn_predict_layers"),
    ],
)
def test_a_published_layer_for_multi_token_prediction_is_left_out(tmp_path, caplog, kind, extra, key):
    saved(folder := tmp_path / "theirs", kind)
    weights = load_file(folder / WEIGHTS)
    _edit(folder, weights | {extra: torch.ones(2, 2).half()}, **{key: 1})
    export_model(folder, tmp_path / "back", check=False)
    assert "also holds the layer for multi-token prediction" in caplog.text
    assert_close(load_file(tmp_path / "back" / WEIGHTS), weights, rtol=0, atol=0)
    assert not _settings(tmp_path / "back").get(key)

    _edit(folder, weights | {"model.layers.4.eh_proj.weight": torch.ones(2, 2)})
    with pytest.raises(UserError, match="has no place in the model"):
        opened(folder)


@pytest.mark.parametrize(
    ("kind", "prefix", "vision"),
    [
        ("qwen3_5_text", "model.language_model.", "model.visual"),
        ("qwen3_5_moe_text", "model.language_model.", "model.visual"),
        ("gemma3_text", "language_model.model.", "vision_tower"),
        ("gemma3_text", "model.language_model.", "model.multi_modal_projector"),
    ],
)
def test_the_text_model_of_a_multimodal_folder_is_imported(tmp_path, caplog, kind, prefix, vision):
    theirs = saved_as_multimodal(tmp_path / "theirs", kind, prefix, vision)
    assert export_model(tmp_path / "theirs", tmp_path / "ours", format="megalm")["logit_error"] < 1e-5
    assert "also holds the vision encoder" in caplog.text
    export_model(tmp_path / "ours", tmp_path / "back", check=False)
    assert _settings(tmp_path / "back")["model_type"] == kind
    _assert_same_logits(tmp_path / "back", theirs)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_5_moe_text", "minimax_m2", "ernie4_5_moe"])
def test_experts_are_read_when_they_are_stored_stacked(tmp_path, kind):
    theirs = saved(tmp_path, kind, stacked=True)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / WEIGHTS)
    _assert_same_logits(tmp_path, theirs)


def test_the_routers_bias_is_imported_moves_in_training_and_is_exported_in_fp32(tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    saved(tmp_path / "theirs", "deepseek_v3", num_hidden_layers=2)
    before = load_file(tmp_path / "theirs" / WEIGHTS)[name]
    model = {"init_from": str(tmp_path / "theirs"), "vocab_size": 271}
    run(tmp_path / "run", model=model, train={"steps": 2, "eval_every": 0})
    assert export_model(tmp_path / "run", tmp_path / "out", dtype=torch.bfloat16)["logit_error"] < 1e-5
    after = load_file(tmp_path / "out" / WEIGHTS)[name]
    assert after.equal(tensors(tmp_path / "run")["blocks.1.feed_forward.router.choice_bias"])
    assert 0 < (after - before).abs().max() < 0.01 < before.abs().max()


def test_the_export_check_finds_a_wrong_expert_that_no_token_reaches(tmp_path, monkeypatch):
    saved(tmp_path / "theirs", "glm4_moe")
    weights = load_file(tmp_path / "theirs" / WEIGHTS)
    weights["model.layers.2.mlp.gate.e_score_correction_bias"][1] = -100
    _edit(tmp_path / "theirs", weights)
    export_model(tmp_path / "theirs", tmp_path / "ours", format="megalm", check=False)

    expert, place = "blocks.2.feed_forward.experts.1", SparseLlama.place
    swapped = {f"{expert}.gate.weight": f"{expert}.up.weight", f"{expert}.up.weight": f"{expert}.gate.weight"}
    monkeypatch.setattr(
        SparseLlama, "place", lambda self, name, config: place(self, swapped.get(name, name), config)
    )
    with pytest.raises(RunFailed, match="an expert's output differs"):
        export_model(tmp_path / "ours", tmp_path / "wrong")
    assert not (tmp_path / "wrong").exists()
    monkeypatch.setattr("megalm.convert.expert_check.ExpertComparison.largest_error", lambda *_: 0.0)
    assert export_model(tmp_path / "ours", tmp_path / "unseen")["logit_error"] < 1e-5


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_next"])
def test_lora_and_ia3_are_merged_into_an_moe(tmp_path, kind):
    saved(tmp_path / "theirs", kind, num_hidden_layers=2)
    model = {"init_from": str(tmp_path / "theirs"), "vocab_size": 271, "lora_rank": 2, "ia3": True}
    run(tmp_path / "run", model=model, train={"steps": 2, "eval_every": 0}, optim={"lr": 0.1})
    scales = tensors(tmp_path / "run")["blocks.1.feed_forward.ia3_adaptor.inner"]
    assert (scales - 1).abs().max() > 0.01
    assert export_model(tmp_path / "run", tmp_path / "out")["logit_error"] < 1e-5
    assert _settings(tmp_path / "out")["model_type"] == kind
