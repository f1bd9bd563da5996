"""Training tokenizers: the sample, the vocabulary and the command."""

import json
import os
import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from data_utils.errors import DataError
from data_utils.readers import read_texts
from data_utils.tokenization import files_by_language, load_tokenizer, train_tokenizer
from data_utils.tokenization.sample import PASSAGE_CHARS, _passages, draw_sample
from megalm.cli.tokenizer import command
from tests.shared_data import REPO, shared_file
from tests.test_data_utils.test_tokenizers import CHARACTERS

MODELS = ["bpe", "unigram"]
TRAPS = ["</s>", "[MASK]", "<R>", "<2de>", "<unk>", "<0x41>", "  ", *"▁▅ \n\r\t\0\ufdd0"]


def made_up_text(letters, lines, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(200)]
    return "".join(" ".join(rng.choices(words, k=8)) + "\n" for _ in range(lines))


@pytest.fixture(scope="module", params=MODELS)
def trained(request):
    texts = {
        "en": [made_up_text("abcdefgh", 200), " ".join(TRAPS) * 50],
        "de": [made_up_text("äöüßxyz", 100)],
    }
    return train_tokenizer(texts, 450, model=request.param, langs=["en", "de"])[0]


def test_the_vocabulary_has_the_size_and_the_markers_asked_for(trained):
    assert trained.vocab_size == len(trained.vocab) == 450
    markers = ["</s>", "<pad>", "<s>", "<unk>", "[MASK]", "<R>", "<S>", "<X>", "<2de>", "<2en>"]
    assert dict(trained.special_tokens) == {token: number for number, token in enumerate(markers)}
    text = made_up_text("abcdefgh", 10)
    assert len(trained.encode(text)) < 0.7 * len(text)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TRAPS) | CHARACTERS).map("".join))
def test_any_text_decodes_to_itself_without_special_tokens(trained, text):
    ids = trained.encode(text)
    assert trained.decode(ids) == text
    assert not set(ids) & set(trained.special_tokens.values())


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_hindi_and_vietnamese_survive_here_and_in_transformers(model, tmp_path):
    from transformers import AutoTokenizer

    lines = {lang: "".join(read_texts([shared_file(f"alt/dev.{lang}")])).split("\n") for lang in ("hi", "vi")}
    tokenizer, reports = train_tokenizer({lang: lines[lang][:500] for lang in lines}, 2000, model=model)
    tokenizer.save(tmp_path)
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.fingerprint == tokenizer.fingerprint
    assert theirs.encode("".join(TRAPS), split_special_tokens=True) == ours.encode("".join(TRAPS))
    for lang, texts in lines.items():
        encoded = [ids.tolist() for ids in ours.encode_batch(texts)]
        assert encoded == theirs(texts)["input_ids"]
        assert [ours.decode(ids) for ids in encoded] == theirs.batch_decode(encoded) == texts
        rate = sum(map(len, encoded[:500])) / sum(map(len, texts[:500]))
        assert reports[lang].tokens_per_character == pytest.approx(rate, rel=0.02)
        # A rule that cuts Hindi at each vowel sign, as GPT-2's does, stays above this.
        assert rate < 0.5


@pytest.mark.slow
def test_another_process_on_other_threads_trains_the_same(tmp_path):
    text = made_up_text("abcdefgh", 400)
    code = (
        "import sys; from data_utils.tokenization import train_tokenizer; text = sys.stdin.read()\n"
        f"for m in {MODELS}:\n"
        "  print(train_tokenizer({'a': [text]}, 400, model=m, sample_chars=9000)[0].fingerprint)"
    )
    env = {**os.environ, "RAYON_NUM_THREADS": "3"}
    printed = subprocess.check_output([sys.executable, "-c", code], input=text, text=True, cwd=REPO, env=env)
    for seed in (0, 1):
        here = [train_tokenizer({"a": [text]}, 400, model=m, sample_chars=9000, seed=seed)[0] for m in MODELS]
        assert ([tokenizer.fingerprint for tokenizer in here] == printed.split()) == (seed == 0)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    lines=st.lists(st.integers(1, 600), min_size=1, max_size=4),
    budget=st.integers(1000, 8000),
    temperature=st.sampled_from([1, 2, 5, float("inf")]),
)
def test_the_sample_is_bounded_and_balanced(lines, budget, temperature):
    texts = {str(lang): [f"{lang}{line:09d}" for line in range(count)] for lang, count in enumerate(lines)}
    samples = draw_sample(texts, budget, temperature, seed=0)
    weights = [count ** (1 / temperature) for count in lines]
    total = min(budget, 10 * max(lines) * sum(weights) / max(weights))
    for lang, weight in zip(texts, weights, strict=True):
        passages = samples[lang].passages
        assert samples[lang].characters == 10 * len(texts[lang])
        assert sum(map(len, passages)) == pytest.approx(total * weight / sum(weights), abs=1)
        # Nothing is repeated until all of the language has been used.
        assert len(set(passages[:-1])) == min(len(passages) - 1, len(texts[lang]))


def test_the_sample_comes_from_all_of_the_text_in_flat_memory():
    tracemalloc.start()
    sample = draw_sample({"a": (f"{line:0500d}" for line in range(20_000))}, 500_000, 5, seed=0)["a"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    quarters = Counter(int(passage) // 5000 for passage in sample.passages)
    assert all(200 < quarters[quarter] < 300 for quarter in range(4))
    assert peak < 2_000_000


@pytest.mark.parametrize("unit", ["x", " ", "\n", "word ", "a line\n"])
def test_passages_are_short_and_lose_nothing(unit):
    passages = list(_passages(unit * 2501))
    assert "".join(passages) == unit * 2501 and all(0 < len(text) <= PASSAGE_CHARS for text in passages)
    assert unit == "x" or {word for text in passages for word in text.split()} == set(unit.split())


@pytest.mark.parametrize("model", MODELS)
def test_too_little_text_gives_a_smaller_vocabulary_and_says_so(model, caplog):
    tokenizer, _ = train_tokenizer({"a": ["hello world"]}, 8000, model=model)
    assert f"only {tokenizer.vocab_size} of the 8000" in caplog.text
    assert tokenizer.decode(tokenizer.encode("hello you")) == "hello you"


def test_a_unigram_vocabulary_too_small_for_its_characters_names_the_size_that_works():
    texts = {"a": [made_up_text("abcdefgh", 50)]}
    with pytest.raises(DataError, match="at least 273"):
        train_tokenizer(texts, 272, model="unigram")
    assert train_tokenizer(texts, 273, model="unigram")[0].vocab_size == 273


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 264}, "must be above 264"),
        ({"vocab_size": 10**12}, "at most"),
        ({"model": "word"}, "bpe or unigram"),
        ({"temperature": 0}, "temperature is 0"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"sample_chars": 0}, "at least 1000"),
        ({"texts": {}}, "no text"),
        ({"texts": {"en": ["a"], "de": [""]}}, "no text for de"),
        ({"texts": {"en": ["\n\n"]}, "model": "unigram"}, "Add text"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(DataError, match=message):
        train_tokenizer(**{"texts": {"en": ["some text"]}, "vocab_size": 300, **changes})


def test_files_are_grouped_by_the_language_in_their_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "de").mkdir()
    for name in ("t.en-de.en", "t.en-de.de", "de/1.txt", "wiki_EN.txt", "pt-BR.txt", "dense.txt", "x.txt"):
        (tmp_path / name).write_text("text")
    inputs = ["t.*", "de", "wiki_EN.txt", "pt-BR.txt", "dense.txt", "pt=x.txt"]
    groups = files_by_language(inputs, ["en", "de", "pt", "pt-BR"])
    assert {lang: list(map(str, files)) for lang, files in groups.items()} == {
        "de": ["t.en-de.de", "de/1.txt"],
        "en": ["t.en-de.en", "wiki_EN.txt"],
        "pt-BR": ["pt-BR.txt"],
        "dense.txt": ["dense.txt"],
        "pt": ["x.txt"],
    }
    with pytest.raises(DataError, match="not among en"):
        files_by_language(["fr=x.txt"], ["en"])


def run_command(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_command_saves_a_tokenizer_and_reports_each_language(tmp_path):
    english, german = made_up_text("abcdefgh", 50), made_up_text("äöüß", 10)
    (tmp_path / "a.en").write_text(english, "utf-8")
    (tmp_path / "b.de.jsonl").write_text(json.dumps({"body": german}))
    inputs = [tmp_path / "a.en", tmp_path / "b.de.jsonl", "--text-key", "body", "--vocab-size", 300]
    result = run_command(
        *inputs, "--output", tmp_path / "new" / "out", "--langs", "en, de", "--model", "unigram"
    )
    report, tokenizer = json.loads(result.stdout), load_tokenizer(tmp_path / "new" / "out")
    assert (report["fingerprint"], report["langs"]) == (tokenizer.fingerprint, ["de", "en"])
    assert (tokenizer.model, tokenizer.vocab_size) == ("Unigram", 300)
    assert [row["characters"] for row in report["languages"].values()] == [len(english), len(german)]
    rate = len(tokenizer.encode(english)) / len(english)
    assert report["languages"]["en"]["tokens_per_character"] == pytest.approx(rate, abs=1e-3)
    with pytest.raises(DataError, match="not a folder that can be written"):
        run_command(*inputs, "--output", tmp_path / "a.en" / "out")
    with pytest.raises(DataError, match="delimiter is for"):
        run_command(*inputs, "--output", tmp_path, "--delimiter", ";")
