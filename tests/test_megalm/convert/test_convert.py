"""In and out of transformers' format."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import megalm as package
from data_utils.tokenization import load_tokenizer
from megalm.convert import export_model, open_model
from megalm.runtime.errors import RunFailed, UserError
from megalm.training.run import train
from tests.jobs import assert_one_message
from tests.models import VARIANTS, random_tokens, random_transformers
from tests.ranks import on_ranks
from tests.runs import SHARDED, curve, run, tensors, tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = {
    "gpt2": ("gpt2", {"layer_norm_epsilon": 1e-2, "n_inner": 40}),
    "llama": (
        "llama",
        {
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 6,
            "intermediate_size": 40,
            "rms_norm_eps": 1e-2,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {**LLAMA3, "rope_theta": 50.0, "original_max_position_embeddings": 16},
        },
    ),
}


def _saved(folder, kind="gpt2", **settings):
    model = random_transformers(KINDS[kind][0], **KINDS[kind][1] | settings)
    model.save_pretrained(folder)
    load_tokenizer("byte").save(folder)
    return model


def _logits(path):
    with open_model(path) as stored:
        return stored.build()(random_tokens(2, 24))


def _pass_through(source, folder, ranks, tensor, **sections):
    config = tiny(
        folder, train={"steps": 1, "eval_every": 0}, optim={"lr": 0}, data={"tokenizer": None}, **sections
    )
    config = config.model_copy(update={"model": type(config.model)(init_from=str(source))})
    on_ranks(ranks, train, config.replace("parallel", tensor=tensor))


@pytest.mark.parametrize("kind", KINDS)
def test_the_round_trip_through_tensor_sizes_2_and_4_is_exact(tmp_path, kind):
    expected = _saved(tmp_path / "hf", kind)(random_tokens(2, 24)).logits
    assert export_model(tmp_path / "hf", tmp_path / "imported", format="megalm")["logit_error"] < 1e-5
    _pass_through(tmp_path / "imported", tmp_path / "tp2", 2, 2)
    _pass_through(tmp_path / "tp2", tmp_path / "tp4", 4, 4)
    _pass_through(tmp_path / "hf", tmp_path / "zero", 4, 2, **SHARDED["zero3"])
    assert_close(tensors(tmp_path / "zero"), tensors(tmp_path / "tp4"), rtol=0, atol=0)
    for name, tensor in (("hf", 4), ("imported", 1), ("tp2", 4), ("tp4", 2)):
        for logits in on_ranks(tensor, _logits, tmp_path / name, tensor=tensor):
            assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert export_model(tmp_path / "tp4", tmp_path / "back")["logit_error"] < 1e-5
    assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("back", "hf")), rtol=0, atol=0
    )


def test_a_fine_tuned_export_scores_in_transformers_what_eval_scored(megalm, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    _saved(tmp_path / "hf", "llama", tie_word_embeddings=True)
    pairs = [{"prompt": f"{a}+{b}=", "text": str(a + b)} for a in range(9) for b in range(9)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    data = {"train": str(tmp_path / "pairs.jsonl"), "split": None, "samples": "document", "tokenizer": None}
    config = tiny(tmp_path / "run", data=data, train={"global_batch": 81, "steps": 10}, optim={"lr": 1e-2})
    config = config.model_copy(update={"model": type(config.model)(init_from=str(tmp_path / "hf"))})
    on_ranks(2, train, config.replace("parallel", tensor=2))
    assert curve(tmp_path / "run", "tokens")[0] == sum(len(pair["text"]) + 1 for pair in pairs)
    assert curve(tmp_path / "run")[-1] < curve(tmp_path / "run")[0] - 1

    assert megalm("export", tmp_path / "run", tmp_path / "out").returncode == 0
    (tmp_path / "text.txt").write_bytes(b"\n1+2=3\r\n \xc3\xa9 4+4=8")
    scored = json.loads(megalm("eval", tmp_path / "run", "--data", tmp_path / "text.txt").stdout)
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")(
        "\n1+2=3\r\n é 4+4=8", return_tensors="pt"
    ).input_ids
    loss = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids, labels=ids).loss.item()
    assert (scored["loss"], scored["tokens"]) == (pytest.approx(loss, rel=1e-5), 16)
    assert scored["bits_per_byte"] == pytest.approx(loss / 0.693147, rel=1e-5)


def test_what_transformers_cannot_express_is_refused_and_handed_over_in_our_format(megalm, tmp_path):
    run(tmp_path / "run", model=VARIANTS["llama"] | {"bias": True}, train={"steps": 1})
    assert_one_message(
        megalm("export", tmp_path / "run", tmp_path / "out"), "qk_norm=True", "--format megalm"
    )
    assert sorted(os.listdir(tmp_path)) == ["run"]
    assert (
        megalm(
            "export", tmp_path / "run", tmp_path / "out", "--format", "megalm", "--dtype", "bf16"
        ).returncode
        == 0
    )
    rounded = {name: weight.bfloat16() for name, weight in tensors(tmp_path / "run").items()}
    assert_close(load_file(tmp_path / "out/model.safetensors"), rounded, rtol=0, atol=0)
    assert package.load(tmp_path / "out").generate("a", max_new_tokens=3, seed=0)
    assert json.loads(megalm("inspect", tmp_path / "out").stdout)["dtype"] == "bfloat16"
    assert_one_message(megalm("export", tmp_path / "run", tmp_path / "out"), "exists already")


def test_missing_biases_become_zeros_and_a_large_model_several_files(tmp_path):
    run(tmp_path / "run", model={"bias": False, "tie_embeddings": False}, train={"steps": 1})
    with mock.patch("megalm.convert.tensor_files._FILE_BYTES", 60_000):
        assert export_model(tmp_path / "run", tmp_path / "out")["logit_error"] < 1e-5
    assert len(list(tmp_path.glob("out/model-*.safetensors"))) > 2


def test_the_check_catches_a_wrong_conversion(tmp_path):
    _saved(tmp_path / "hf")
    with (
        mock.patch.dict("megalm.families.base.ACTIVATIONS", gelu_new="relu"),
        pytest.raises(RunFailed, match="differ"),
    ):
        export_model(tmp_path / "hf", tmp_path / "out", format="megalm")
    assert os.listdir(tmp_path) == ["hf"]


def _edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def _add_tensor(name):
    def add(folder):
        path = folder / "model.safetensors"
        save_file({**load_file(path), name: torch.ones(271, 32)}, folder / "new")
        (folder / "new").replace(path)

    return add


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            _edit_config(scale_attn_by_inverse_layer_idx=True),
            "inverse_layer_idx is True, which megalm cannot",
        ),
        (_edit_config(activation_function="mish"), "activation_function is mish"),
        (_edit_config(model_type="t5"), "model_type is t5"),
        (_edit_config(n_layer="many"), "n_layer is 'many'"),
        (_edit_config(n_layer=1), "has no place in the model"),
        (_edit_config(n_layer=3), "lacks the tensor transformer.h.2"),
        (_edit_config(n_embd=64), "has the shape"),
        (_add_tensor("lm_head.weight"), "is tied to .* but differs"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "damaged or cut off"),
    ],
)
def test_a_folder_that_would_give_another_model_is_refused(tmp_path, spoil, words):
    _saved(tmp_path)
    spoil(tmp_path)
    with pytest.raises(UserError, match=words):
        _logits(tmp_path)


def test_an_older_folder_with_pickled_weights_and_no_tokenizer(tmp_path):
    model = random_transformers("gpt2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_close(_logits(tmp_path), model(random_tokens(2, 24)).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="comes with no tokenizer"):
        package.load(tmp_path)


def test_the_start_token_and_generation_config_travel_with_the_model(tmp_path):
    from transformers import AutoTokenizer

    _saved(source := tmp_path / "hf", "llama")
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    start = {"<s>": {"id": "<s>", "ids": [258], "tokens": ["<s>"]}}
    processor = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": start}
    spec = json.loads((source / "tokenizer.json").read_text())
    (source / "tokenizer.json").write_text(json.dumps({**spec, "post_processor": processor}))
    (source / "megalm_tokenizer.json").unlink()
    (source / "generation_config.json").write_text(
        '{"eos_token_id": [256, 10], "top_k": 1, "do_sample": true}'
    )
    export_model(source, tmp_path / "imported", format="megalm", check=False)
    model = package.load(tmp_path / "imported")
    assert model.check_prompts(["a"]) == [[258, 97]]
    assert model.generate("a", max_new_tokens=9) == model.generate("a", max_new_tokens=9, greedy=True)
    _pass_through(tmp_path / "imported", tmp_path / "run", 1, 1)
    for name in ("imported", "run"):
        export_model(tmp_path / name, tmp_path / "out", check=False)
        assert AutoTokenizer.from_pretrained(tmp_path / "out")("a").input_ids == [258, 97]
        assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [256, 10]
        shutil.rmtree(tmp_path / "out")
