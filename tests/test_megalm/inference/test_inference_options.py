"""Averaging, output files, BLEU's tokenizer, and options that would do nothing."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from data_utils.tokenization import load_tokenizer
from megalm.convert import export_model
from megalm.inference import translation_scores
from megalm.runtime.errors import UserError
from tests.jobs import assert_one_message
from tests.models import random_transformers
from tests.runs import run, saved_steps, step_folder, tensors
from tests.shared_data import REPO

TRANSLATOR = REPO / "tests/released/0.1.0/models/mbart"


def test_only_consecutive_saves_are_averaged(megalm, tmp_path):
    folder, options = tmp_path / "run", ("--format", "megalm")
    run(
        folder,
        train={"steps": 8, "save_every": 1, "eval_every": 0},
        checkpoint={"keep_every": 4, "keep_last": 3},
    )
    assert saved_steps(folder) == [4, 6, 7, 8]
    refused = megalm("export", folder, tmp_path / "out", "--average", 4, *options)
    assert_one_message(refused, "6, 7, 8", "Earlier ones (4)", "checkpoint.keep_last=4")
    assert_one_message(
        megalm("export", step_folder(folder, 6), tmp_path / "out", "--average", 2), "keep_last"
    )
    done = megalm("export", folder, tmp_path / "out", "--average", 3, *options)
    assert json.loads(done.stdout)["averaged_steps"] == [6, 7, 8]
    saves = [tensors(step_folder(folder, step)) for step in (6, 7, 8)]
    mean = {name: sum(save[name] for save in saves) / 3 for name in saves[0]}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), mean)
    shutil.rmtree(step_folder(folder, 7))
    assert_one_message(
        megalm("export", folder, tmp_path / "other", "--average", 2), "1 checkpoint(s) in a row"
    )
    assert_one_message(megalm("export", folder, step_folder(folder, 8) / "hf"), "may prune")


def test_translate_replaces_only_its_own_unchanged_output(megalm, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.txt"
    source.write_text("one\n")
    command = ("translate", TRANSLATOR, "--max-length", -3, "--output", output, "--input")
    output.write_text("mine\n")
    assert_one_message(megalm(*command, source), "is not as megalm wrote it")
    assert output.read_text() == "mine\n"
    output.unlink()
    assert [megalm(*command, source).returncode for _ in range(2)] == [0, 0]
    assert_one_message(megalm(*command, tmp_path / "*.txt"), "overwrite an input")
    output.write_text(output.read_text() + "corrected by hand\n")
    assert_one_message(megalm(*command, source), "is not as megalm wrote it")


@pytest.mark.parametrize(
    ("language", "reference", "tokenizer"),
    [
        ("zh_CN", "今天天气很好我们去公园散步吧", "zh"),
        ("ja", "今日は天気がいいので公園を散歩しましょう", "char"),
        ("ko", "오늘은 날씨가 좋으니 공원에서 산책합시다", "char"),
        ("de", "Heute gehen wir im Park von 北京 spazieren.", "13a"),
    ],
)
def test_bleu_is_tokenized_for_the_target_language(language, reference, tokenizer):
    from sacrebleu import corpus_bleu

    expected = corpus_bleu([reference[:-2]], [[reference]], tokenize=tokenizer).score
    assert expected > 50
    for stated in (language, None):
        scores = translation_scores([reference[:-2]], [reference], language=stated)
        assert (scores["bleu"], f"tok:{tokenizer}" in scores["signature"]) == (expected, True)


def test_options_that_would_change_nothing_are_refused(megalm, reference, tmp_path):
    export_model(reference, tmp_path / "greedy", format="megalm")
    (tmp_path / "greedy/generation_config.json").write_text('{"do_sample": false}')
    for model, options, words in [
        (reference, ("--seed", 1, "--greedy"), "--seed means nothing with --greedy"),
        (reference, ("--seed", 1, "--temperature", 0), "--seed means nothing with --temperature 0"),
        (reference, ("--top-p", 0.5, "--top-k", 1), "--top-p means nothing with --top-k 1"),
        (reference, ("--batch-size", 2, "--stream"), "--batch-size means nothing with --stream"),
        (tmp_path / "greedy", ("--seed", 1), "--seed means nothing, since the generation config"),
    ]:
        assert_one_message(megalm("generate", model, "--prompt", "a", *options), words)
    assert (
        "--seed" not in megalm("generate", tmp_path / "greedy", "--prompt", "a", "--max-new-tokens", 1).stderr
    )


def test_no_notice_interrupts_a_streamed_text(megalm, reference, monkeypatch):
    command = ("generate", reference, "--prompt", "def", "--max-new-tokens", 30, "--greedy")
    apart = megalm(*command)
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    assert "outgrew" in apart.stderr and megalm(*command).stdout == apart.stdout + apart.stderr


@pytest.mark.slow
def test_the_harness_searches_beams_as_transformers_does(tmp_path):
    from lm_eval.api.instance import Instance

    from megalm.harness import MegalmLM

    model = random_transformers("gpt2", vocab_size=264, eos_token_id=104)
    model.transformer.wte.weight.detach()[128:] = 0  # So that it writes plain text.
    model.save_pretrained(tmp_path)
    (tokenizer := load_tokenizer("byte")).save(tmp_path)
    ours = MegalmLM(str(tmp_path))

    def generate(prompt, **settings):
        asked = {"until": [], "max_gen_toks": 8, **settings}
        return ours.generate_until([Instance("generate_until", {}, (prompt, asked), 0)])[0]

    for settings in ({"num_beams": 1}, {"num_beams": 4}, {"num_beams": 3, "no_repeat_ngram_size": 2}):
        for prompt in ("ab", "some words"):
            ids = model.generate(torch.tensor([list(prompt.encode())]), max_new_tokens=8, **settings)
            assert generate(prompt, **settings) == tokenizer.decode(ids[0, len(prompt) :]).removesuffix("h")
    with pytest.raises(UserError, match="no setting penalty_alpha"):
        generate("a", penalty_alpha=0.5)
