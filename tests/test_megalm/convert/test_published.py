"""Published models give here what they give in transformers."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

import megalm as package
from tests.jobs import assert_one_message
from tests.ranks import on_ranks
from tests.shared_data import hub_model, shared_file

pytestmark = pytest.mark.slow

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The capital of France is"


def _theirs(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = hub_model(name)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return folder, model, AutoTokenizer.from_pretrained(folder)


def _logits_and_text(folder):
    model = package.load(folder)
    logits = model.module(torch.tensor(model.check_prompts([PROMPT])))
    return logits.clone(), model.generate(PROMPT, greedy=True, max_new_tokens=8)


@pytest.mark.parametrize(("name", "tensor"), [(GPT2, 2), ("distilbert/distilgpt2", 4), (SMOL, 3)])
def test_logits_and_greedy_text(name, tensor):
    folder, model, tokenizer = _theirs(name)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.shape[1] :])
    for logits, text in (
        _logits_and_text(folder),
        on_ranks(tensor, _logits_and_text, folder, tensor=tensor)[0],
    ):
        assert_close(logits, model(ids).logits, atol=5e-4, rtol=1e-4)
        assert text == expected


def _perplexity(folder, text):
    return package.load(folder).perplexity(text)["perplexity"]


def test_pythia_has_the_perplexity_that_it_has_in_transformers():
    folder, model, tokenizer = _theirs("EleutherAI/pythia-70m")
    text = shared_file("wikitext-2-raw/wiki.test.raw").read_text()[:1500]
    ids = tokenizer(text, return_tensors="pt").input_ids
    expected = model(ids, labels=ids).loss.exp().item()
    assert on_ranks(2, _perplexity, folder, text, tensor=2)[0] == pytest.approx(expected, rel=1e-3)


def test_a_tensor_size_that_cannot_work_is_explained(megalm):
    done = megalm("generate", hub_model(SMOL), "--prompt", "a", "--nproc", 9)
    assert_one_message(done, "kv_heads (3)", "splits over 1, 3 rank(s)", "--tensor")


def _scores(folder, text, passages):
    model = package.load(folder, window=128)
    return model.perplexity(text), model.last_word(passages)


def test_slices_of_wikitext_and_lambada():
    text = shared_file("wikitext-2-raw/wiki.test.raw").read_text()[:900]
    passages = [
        json.loads(line)["text"]
        for line in shared_file("lambada/lambada_test.jsonl").read_text().split("\n")[:4]
    ]
    folder, model, tokenizer = _theirs(GPT2)
    perplexity, last_word = on_ranks(2, _scores, folder, text, passages, tensor=2)[0]

    def scored(ids, count):
        log_p = model(torch.tensor([ids[:-1]]), logits_to_keep=count).logits[0].log_softmax(-1)
        return log_p[range(count), ids[-count:]].sum().item(), log_p.argmax(1).tolist() == ids[-count:]

    ids = tokenizer.encode(text)
    windows = [ids[start : start + 129] for start in range(0, len(ids) - 1, 128)]
    total = -sum(scored(window, len(window) - 1)[0] for window in windows)
    assert perplexity["perplexity"] == pytest.approx(math.exp(total / (len(ids) - 1)), rel=1e-4)
    words = [scored(tokenizer.encode(p), len(tokenizer.encode(" " + p.split(" ")[-1]))) for p in passages]
    assert last_word["accuracy"] == sum(right for _, right in words) / 4
    assert last_word["perplexity"] == pytest.approx(math.exp(-sum(log_p for log_p, _ in words) / 4), rel=1e-4)
