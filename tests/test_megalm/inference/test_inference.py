"""Generating and scoring."""

import io
import json
import math
import random
from contextlib import closing

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import megalm as package
import mpu
from data_utils.tokenization import load_tokenizer
from megalm.inference import Draft, Sampling, decode_steps
from megalm.inference.sampling import _truncated, choose
from megalm.inference.scoring import strided_passages
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from tests import jobs
from tests.jobs import assert_one_message
from tests.models import VARIANTS, language_model, random_model, random_transformers
from tests.ranks import on_ranks

PROMPTS = ["a", "some longer prompt", "héllo", "x" * 24, "12"]
CPU = torch.device("cpu")


def test_greedy_text_with_a_repetition_penalty_is_transformers(tmp_path):
    theirs = random_transformers("gpt2", vocab_size=264)
    theirs.save_pretrained(tmp_path)
    options = {"max_new_tokens": 12, "repetition_penalty": 1.5}
    ours = package.load(tmp_path, tokenizer="byte").generate(["ab", "hello"], greedy=True, **options)
    for prompt, text in zip(["ab", "hello"], ours, strict=True):
        ids = theirs.generate(torch.tensor([list(prompt.encode())]), suppress_tokens=[256, 257], **options)
        assert text == load_tokenizer("byte").decode(ids[0, len(prompt) :])


def test_one_text_is_not_taken_for_a_list_of_its_letters(reference):
    model = package.load(reference)
    assert model.last_word("hello there") == model.last_word(["hello there"])
    assert list(model.generate_each("ab", greedy=True)) == model.generate(["ab"], greedy=True)
    for wrong in (("ab", "cd"), "ab", [("a", "b", "c")]):
        with pytest.raises(UserError, match=r"Item 1 is .* no pair"):
            model.score(wrong)


def test_a_temperature_of_0_is_greedy_on_the_command_line_too(megalm, reference):
    command = ("generate", reference, "--prompt", "a", "--max-new-tokens", 4)
    cold = megalm(*command, "--temperature", 0)
    assert cold.stdout == megalm(*command, "--greedy").stdout and "--seed" not in cold.stderr
    assert_one_message(megalm(*command, "--temperature", 0, "--top-p", 0.5), "--top-p means nothing")


def test_top_k_and_top_p_keep_what_transformers_keeps():
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    draw = random.Random(0)
    for _ in range(50):
        logits, k, p = torch.randn(3, 40) * 3, draw.randint(1, 50), draw.random()
        expected = TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, logits))
        assert torch.equal(_truncated(logits, Sampling(top_k=k, top_p=p)), expected)


def test_draws_follow_the_tempered_distribution():
    logits, count = torch.tensor([0.0, 1.0, 2.0, -math.inf]), 20000
    tokens = choose(
        logits.expand(count, -1), [mpu.make_key(n) for n in range(count)], Sampling(temperature=2)
    )
    assert (tokens.bincount(minlength=4) / count).tolist() == pytest.approx(
        (logits / 2).softmax(0).tolist(), abs=0.012
    )


def _generate(variant, batch_size):
    torch.manual_seed(torch.distributed.get_rank())
    with closing(World()) as world:
        model = language_model(world, **VARIANTS[variant])
        texts = model.generate(PROMPTS, batch_size=batch_size, max_new_tokens=30, seed=7, top_p=0.95)
        return (
            texts,
            model.perplexity([prompt * 3 for prompt in PROMPTS], 7)["loss"],
            model.generate("a", max_new_tokens=5),
        )


@pytest.mark.parametrize("variant", ["learned", "llama", "relative"])
def test_a_seed_gives_one_text_in_any_batch_and_layout_and_beyond_the_window(variant):
    ((texts, loss, _),) = on_ranks(1, _generate, variant, 1, tensor=1)
    results = on_ranks(4, _generate, variant, 2, tensor=2)
    assert [result[:2] for result in results] == [(texts, pytest.approx(loss, rel=1e-5))] * 4
    assert len({unseeded for *_, unseeded in results}) == 1


def _stop_at_different_steps():
    model = random_model()
    for unit in (*model.blocks, model):
        fully_shard(unit, reshard_after_forward=True)
    sampling, draft = Sampling((2, 5)[mpu.get_data_parallel_rank()], greedy=True), Draft([1, 2])
    list(decode_steps(model, [draft], sampling, CPU, in_step_with=mpu.get_data_parallel_group()))
    return draft.new


def test_fsdp_ranks_that_stop_at_different_steps_both_return():
    short, long = on_ranks(2, _stop_at_different_steps, tensor=1)
    assert (len(short), len(long), long[:2]) == (2, 5, short)


def _with_huge_padding_logits():
    model = language_model(vocab_size=300)
    model.module.final_norm.bias.detach().fill_(10)
    table = model.module.embedding.tokens
    ids = torch.arange(len(table.weight)) + mpu.get_model_parallel_rank() * len(table.weight)
    table.weight.detach()[(ids >= 264) | (ids == 257)] = 50
    return model.generate(PROMPTS, max_new_tokens=10, seed=0)


def test_padding_ids_are_never_sampled():
    texts = on_ranks(2, _with_huge_padding_logits, tensor=2)[0]  # Another id would fail to decode.
    assert any(texts) and "<pad>" not in "".join(texts)


def test_streams_and_stop_strings(reference):
    model, draw = package.load(reference), random.Random(0)
    for seed in range(12):
        whole = model.generate("def ", max_new_tokens=30, seed=seed, temperature=1.5)
        stop = (
            [whole[(start := draw.randrange(len(whole))) : start + 3].rstrip("\ufffd") or "e", "never"]
            if whole
            else []
        )
        options = {
            "max_new_tokens": 30,
            "seed": seed,
            "temperature": 1.5,
            "stop": stop * ("\ufffd" not in stop[0]) if stop else [],
        }
        expected = whole.split(stop[0])[0] if options["stop"] else whole
        assert "".join(model.stream("def ", **options)) == model.generate("def ", **options) == expected


def test_strided_windows_score_each_token_once_with_the_most_context():
    draw = random.Random(0)
    for _ in range(300):
        length, window, first = draw.randint(0, 40), draw.randint(1, 9), draw.randint(1, 12)
        stride = draw.randint(1, window)
        passages = list(strided_passages(range(length), first, window, stride))
        assert [n for ids, scored in passages for n in ids[-scored:]] == list(range(first, length))
        assert all(scored < len(ids) <= window + 1 and ids[0] % stride == 0 for ids, scored in passages)


def test_the_commands(megalm, reference, tmp_path, monkeypatch):
    (tmp_path / "prompts.txt").write_bytes(b"def\r\n\r\n--x\r\n")
    options = ("--seed", 3, "--max-new-tokens", 8)
    done = megalm("generate", reference, "--input", tmp_path / "prompts.txt", "--jsonl", *options)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["prompt"] for row in rows] == ["def", "", "--x"]
    plain = "".join(f"{row['prompt']}{row['text']}\n" for row in rows)
    assert (
        megalm("generate", reference, "--input", tmp_path / "prompts.txt", "--stream", *options).stdout
        == plain
    )
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(b"def\n\n--x\n" + b"y" * 99 + b"\nstop\nz\n"))
    )
    done = megalm("generate", reference, "--interactive", *options)
    assert (done.stdout, done.stderr.count("has 99 tokens")) == (plain, 1)
    assert_one_message(
        megalm("generate", reference, "--prompt", "a", "--prompt", "y" * 17), "Prompt 2 has 17", "most 16"
    )
    assert_one_message(megalm("generate", reference, "--prompt", "a", "--top-p", 2), "top_p")
    assert_one_message(megalm("generate", reference, "--prompt", "a", "--greedy", "--top-k", 2), "--top-k")
    assert_one_message(
        megalm("eval", reference, "--data", tmp_path / "prompts.txt", "--stride", 17), "stride"
    )
    assert_one_message(
        megalm("eval", tmp_path / "absent", "--data", tmp_path / "prompts.txt"), "does not exist"
    )


@pytest.mark.slow
def test_ranks_get_the_commands_arguments(megalm, reference):
    arguments = (
        "generate",
        reference,
        "--prompt=--a 'b",
        "--prompt",
        "",
        "--stop",
        "e ",
        "--jsonl",
        "--seed",
        0,
    )
    assert jobs.megalm(*arguments, "--nproc", 2).stdout == megalm(*arguments).stdout != ""


def test_long_work_goes_on_after_a_nested_block_ends():
    with (world := World()).taking_its_time():
        with world.taking_its_time():
            pass
        assert world.in_long_work
    assert not world.in_long_work


@pytest.mark.slow
def test_the_harness_adapter_agrees_with_its_transformers_model(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from megalm.harness import MegalmLM

    model = random_transformers("gpt2", vocab_size=264)
    model.transformer.wte.weight.detach()[128:] = 0  # So that it writes plain text.
    model.save_pretrained(tmp_path)
    load_tokenizer("byte").save(tmp_path)
    ours, theirs = MegalmLM(str(tmp_path)), HFLM(str(tmp_path), device="cpu", prefix_token_id=256)
    asked = {
        "loglikelihood": [("a b ", "c"), ("", "abc"), ("long " * 9, "end")],
        "loglikelihood_rolling": [("some words " * 6,)],
        "generate_until": [
            ("ab", {"until": ["q"], "max_gen_toks": 6}),
            ("z" * 40, {"until": [], "max_gen_toks": 4}),
        ],
    }
    for method, requests in asked.items():
        found = [getattr(lm, method)([Instance(method, {}, r, 0) for r in requests]) for lm in (ours, theirs)]
        for own, expected in zip(*found, strict=True):
            assert own == (expected if isinstance(own, str) else pytest.approx(expected, rel=1e-4))


def test_bad_settings_are_refused():
    for settings in ({"temperature": -1}, {"temperature": math.nan}, {"stop": [""]}, {"max_new_tokens": 1.5}):
        with pytest.raises(UserError):
            Sampling(**settings)
