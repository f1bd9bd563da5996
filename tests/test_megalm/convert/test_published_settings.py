"""What a published folder holds survives import, fine-tuning and export, as transformers reads it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import megalm as package
from data_utils.tokenization import load_tokenizer
from megalm.convert import export_model, open_model
from megalm.runtime.errors import UserError
from megalm.training.run import train
from tests.jobs import assert_one_message
from tests.models import random_bart, random_transformers
from tests.runs import merged, run, tiny, toy_pairs

TEMPLATES = {"default": "{{ messages[0].content }}<|im_end|>", "tool_use": "tools: {{ messages[0].content }}"}


def _edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _publish(folder, kind="gpt2", **settings):
    """As a fine-tuner leaves it: with added tokens, a resized table and chat templates."""
    from transformers import AutoTokenizer

    load_tokenizer("byte").save(folder / "bytes")
    tokenizer = AutoTokenizer.from_pretrained(folder / "bytes", model_max_length=20, padding_side="left")
    shutil.rmtree(folder / "bytes")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_end|>"], "sep_token": "<sep>"})
    tokenizer.add_tokens(["megalm"])
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder)
    model = random_transformers(kind, vocab_size=len(tokenizer), **settings)
    model.save_pretrained(folder)
    return model


def _fine_tune(source, folder, **model):
    config = tiny(folder, train={"steps": 1, "eval_every": 0}, data={"tokenizer": None})
    train(
        config.model_copy(update={"model": type(config.model)(init_from=str(source), **model)}), console=False
    )


def _as_transformers_reads(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    config = model.config.to_dict() | {"_name_or_path": None, "n_inner": None}
    facts = ("chat_template", "special_tokens_map", "all_special_tokens", "model_max_length", "padding_side")
    return {
        **config,
        **{f"generation.{key}": value for key, value in model.generation_config.to_diff_dict().items()},
        **{f"tokenizer.{fact}": getattr(tokenizer, fact) for fact in facts},
        "ids": tokenizer("a megalm<|im_end|><sep>").input_ids,
    }


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"embd_pdrop": 0.3, "activation_function": "gelu_pytorch_tanh", "summary_type": "mean"}),
        ("llama", {"intermediate_size": 40, "initializer_range": 0.04, "eos_token_id": [256, 264]}),
    ],
)
def test_everything_survives_an_import_and_a_run(tmp_path, kind, settings):
    _publish(source := tmp_path / "hf", kind, use_cache=False, house_style={"a": [1]}, **settings)
    # transformers loads these, though its strict validation would not save them.
    generation = {"do_sample": False, "temperature": 0.6, "eos_token_id": [256, 264], "bad_words_ids": [[7]]}
    (source / "generation_config.json").write_text(json.dumps(generation))
    export_model(source, tmp_path / "imported", format="megalm")
    _fine_tune(tmp_path / "imported", tmp_path / "run")
    expected = _as_transformers_reads(source)
    for name in ("imported", "run"):
        export_model(tmp_path / name, tmp_path / f"{name}-hf")
        found = _as_transformers_reads(tmp_path / f"{name}-hf")
        found["pad_token_id"] = expected["pad_token_id"]
        assert {key: found[key] for key in expected} == expected


def test_what_a_run_changes_wins_over_what_was_published(tmp_path):
    from transformers import AutoConfig

    _publish(tmp_path / "hf", "llama", intermediate_size=40)
    _fine_tune(tmp_path / "hf", tmp_path / "run", rotary_base=500.0, rotary_stretch=2.0, max_positions=48)
    export_model(tmp_path / "run", tmp_path / "out")
    config = AutoConfig.from_pretrained(tmp_path / "out")
    rope = config.rope_parameters
    assert (rope["rope_theta"], rope["factor"], config.max_position_embeddings) == (500, 2, 48)


def test_an_encoder_decoder_keeps_its_settings_through_a_run(tmp_path):
    from transformers import AutoModelForSeq2SeqLM

    theirs = random_bart(
        "mbart", 266, encoder_layerdrop=0.2, decoder_layerdrop=0.1, max_position_embeddings=48
    )
    theirs.generation_config.update(bad_words_ids=[[7]], num_beams=3, length_penalty=2.0)
    theirs.save_pretrained(tmp_path / "hf")
    _edit(tmp_path / "hf/config.json", megalm_token_layout="mbart")
    load_tokenizer("byte", langs=["en", "de"]).save(tmp_path / "hf")
    changes = {"train": {"steps": 1, "eval_every": 0}, "data": {"tokenizer": None}, "translate": {"beam": 1}}
    config = tiny(tmp_path / "run", **merged(toy_pairs(tmp_path), changes))
    train(
        config.model_copy(update={"model": type(config.model)(init_from=str(tmp_path / "hf"), arch="mbart")})
    )
    export_model(tmp_path / "run", tmp_path / "out")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert (model.config.encoder_layerdrop, model.config.decoder_layerdrop) == (0.2, 0.1)
    assert (model.generation_config.bad_words_ids, model.generation_config.num_beams) == ([[7]], 1)
    model.generation_config.validate(strict=True)


@pytest.mark.parametrize("form", ["text", "list", "chat_template.json"])
def test_the_older_forms_of_chat_templates(tmp_path, form):
    from transformers import AutoTokenizer

    _publish(source := tmp_path / "hf")
    (source / "chat_template.jinja").unlink()
    shutil.rmtree(source / "additional_chat_templates")
    expected = TEMPLATES if form == "list" else TEMPLATES["default"]
    if form == "chat_template.json":
        (source / form).write_text(json.dumps({"chat_template": expected}))
    else:
        listed = [{"name": name, "template": text} for name, text in TEMPLATES.items()]
        _edit(source / "tokenizer_config.json", chat_template=listed if form == "list" else expected)
    export_model(source, tmp_path / "out", check=False)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == expected


@pytest.mark.parametrize(
    ("rename", "file"),
    [
        (lambda name: f"_orig_mod.{name}", "model.safetensors"),
        (lambda name: "module._orig_mod." + name.replace("h.1.", "h.1._orig_mod."), "pytorch_model.bin"),
    ],
)
def test_a_trainer_checkpoint_of_a_compiled_model(tmp_path, rename, file):
    _publish(source := tmp_path / "output/checkpoint-50")
    weights = load_file(source / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    (source / "model.safetensors").unlink()
    save = save_file if file.endswith("safetensors") else torch.save
    save({rename(name): tensor for name, tensor in weights.items()}, source / file)
    for name in ("optimizer.pt", "scheduler.pt", "training_args.bin", "trainer_state.json"):
        (source / name).write_text("not to be read")
    assert export_model(source, tmp_path / "imported", format="megalm")["logit_error"] < 1e-5
    export_model(tmp_path / "imported", tmp_path / "out", check=False)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights, rtol=0, atol=0)
    with pytest.raises(UserError, match=r"such as .*checkpoint-50"):
        export_model(source.parent, tmp_path / "other")


def test_an_adapter_is_refused_even_beside_its_base_model(megalm, tmp_path):
    _publish(tmp_path / "base")
    (tmp_path / "checkpoint-9").mkdir()
    for folder in (tmp_path / "base", tmp_path / "checkpoint-9"):
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
        assert_one_message(megalm("import", folder, tmp_path / "out"), "PEFT adapter", "merge_and_unload")
        assert_one_message(megalm("inspect", folder), "PEFT adapter")


def test_settings_that_cannot_be_kept_are_refused_by_name(tmp_path):
    _publish(source := tmp_path / "hf", "llama", intermediate_size=40)
    _edit(source / "generation_config.json", num_return_sequences=3)
    export_model(source, tmp_path / "imported", format="megalm")
    with pytest.raises(UserError, match=r"generation_config\.json .*num_return_sequences"):
        export_model(tmp_path / "imported", tmp_path / "out", check=False)
    yarn = {"factor": 4.0, "original_max_position_embeddings": 32768, "beta_fast": 32, "beta_slow": 1}
    _edit(source / "config.json", rope_scaling={**yarn, "rope_type": "dynamic"})
    with pytest.raises(
        UserError, match=r"rope_scaling\.rope_type is dynamic, .* It has default, linear, llama3"
    ):
        export_model(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_padding_token_that_the_model_has_no_row_for(tmp_path):
    random_transformers("llama", vocab_size=257, intermediate_size=40).save_pretrained(tmp_path / "hf")
    load_tokenizer("byte").save(tmp_path / "hf")
    assert export_model(tmp_path / "hf", tmp_path / "out")["logit_error"] < 1e-5


def test_another_tokenizer_never_replaces_the_models_own(megalm, reference, tmp_path):
    load_tokenizer("char", alphabet=lambda: "abc").save(other := tmp_path / "other")
    (tmp_path / "text.txt").write_text("abc")
    for arguments in [
        ("export", reference, tmp_path / "out"),
        ("import", reference, tmp_path / "out"),
        ("generate", reference, "--prompt", "a"),
        ("eval", reference, "--data", tmp_path / "text.txt"),
    ]:
        assert_one_message(megalm(*arguments, "--tokenizer", other), "is another", "Leave")
    assert package.load(reference, tokenizer="byte").tokenizer.vocab_size == 264


def test_a_model_without_a_tokenizer_takes_a_named_one_whole(tmp_path):
    from transformers import AutoTokenizer

    _publish(tmp_path / "whole").save_pretrained(tmp_path / "bare")
    export_model(tmp_path / "bare", tmp_path / "out", tokenizer=str(tmp_path / "whole"), check=False)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.chat_template, tokenizer.padding_side) == (TEMPLATES, "left")
    random_transformers("gpt2", vocab_size=5000, hidden_size=4).save_pretrained(tmp_path / "large")
    with pytest.raises(UserError, match=r"has 264 tokens, and .* has 5,000"):
        package.load(tmp_path / "large", tokenizer="byte")


def test_commands_print_only_the_keys_that_say_something(megalm, tmp_path):
    run(tmp_path / "run", model={"tie_embeddings": False}, train={"steps": 1, "eval_every": 0})
    expected = {"arch": "gpt2", "layers": 2, "hidden": 32, "heads": 4, "ffn_hidden": 128}
    expected |= {"vocab_size": 401, "max_positions": 16, "tie_embeddings": False}
    exported = json.loads(megalm("export", tmp_path / "run", tmp_path / "out", "--no-check").stdout)
    inspected = json.loads(megalm("inspect", tmp_path / "run").stdout)["checkpoints"][0]
    assert exported["model"] == inspected["model"] == expected
    with open_model(tmp_path / "out") as stored:
        assert type(stored.config)(**expected).shape() == stored.config.shape()


def test_a_new_tokenizer_ends_the_published_ids(tmp_path):
    _publish(tmp_path / "hf", eos_token_id=264)
    sections = {"data": {"tokenizer": "char"}, "loading": {"new_tokenizer": True}}
    sections["model"] = {"init_from": str(tmp_path / "hf")}
    config = tiny(tmp_path / "run", train={"steps": 1, "eval_every": 0}, **sections)
    train(config.model_copy(update={"model": type(config.model)(init_from=str(tmp_path / "hf"))}))
    export_model(tmp_path / "run", tmp_path / "out", check=False)
    found, end = _as_transformers_reads(tmp_path / "out"), load_tokenizer(tmp_path / "out").eod_id
    assert (found["eos_token_id"], found["generation.eos_token_id"]) == (end, end)
