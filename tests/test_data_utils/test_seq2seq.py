"""Lines, noise and batches of encoder-decoder data."""

import gzip
import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

from data_utils import DataError, load_tokenizer, train_tokenizer
from data_utils.readers import read_lines
from data_utils.seq2seq import (
    Batching,
    BatchPlan,
    ExampleMaker,
    LineOptions,
    Noise,
    TokenLayout,
    open_mono,
    open_parallel,
)
from data_utils.seq2seq.sentences import sentence_splitter
from data_utils.tokenization import train_sentencepiece
from tests.runs import TEXT
from tests.shared_data import shared_file

BYTE = load_tokenizer("byte", langs=["en", "de"])
WORDS = [f"w{number}" for number in range(40)]


def _file(folder, name, lines):
    (folder / name).write_text("".join(f"{line}\n" for line in lines), newline="")
    return [folder / name]


def _all(lines):
    return lines.read(np.arange(len(lines)))


def _made(texts, key=0, options=None, langs=("en",), tokenizer=BYTE, **noise):
    maker = ExampleMaker(TokenLayout("mbart", tokenizer), LineOptions(**options or {}), Noise(**noise))
    example = maker.make([texts] if isinstance(texts, str) else texts, langs, key)
    return tokenizer.decode(example.source), tokenizer.decode(example.target)


def test_parallel_files_stay_aligned_whatever_their_lines_hold(tmp_path):
    odd = [f"a{mark}b" for mark in "\r\v\f\x1c\x85\u2028\u2029\t\0"] + ["</s> <2de>", '"']
    source, target = _file(tmp_path, "s", odd), _file(tmp_path, "t", [f"{n}\r" for n in range(len(odd))])
    assert _all(open_parallel(source, target, ("en", "de"), BYTE)) == [[s, str(n)] for n, s in enumerate(odd)]


@pytest.mark.parametrize(
    "content",
    [
        b"a\nb",
        b"\xef\xbb\xbfa\r\nb\r\n",
        b"a\rb\r",
        "a\nb\n".encode("utf-16"),
        gzip.compress(b"a\nb\n", mtime=0),
    ],
)
def test_lines_as_people_save_them(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    assert list(read_lines([tmp_path / "a"])) == ["a", "b"]


def test_unequal_files_are_refused_and_a_blank_side_drops_its_pair(tmp_path):
    target = _file(tmp_path, "t", "xyz")
    with pytest.raises(DataError, match=r"s has 4 lines and .*t has 3"):
        open_parallel(_file(tmp_path, "s", "abcd"), target, ("en", "de"), BYTE)
    with pytest.raises(DataError, match=r"s1 has 3 lines and .*t1 has 2.*ends with a blank"):
        shards = {"s1": ["a", "b", ""], "s2": "c", "t1": "xy", "t2": ["z", ""]}
        paths = [path for name, lines in shards.items() for path in _file(tmp_path, name, lines)]
        open_parallel(paths[:2], paths[2:], ("en", "de"), BYTE)
    lines = open_parallel(_file(tmp_path, "s", ["a", " ", "c"]), target, ("en", "de"), BYTE)
    assert (_all(lines), lines.blank) == ([["a", "x"], ["c", "z"]], 1)


def test_a_damaged_index_is_built_again(tmp_path):
    paths = _file(tmp_path, "a", ["one", "two"])
    open_mono(paths, "en", BYTE, cache_dir=tmp_path / "cache")
    next(tmp_path.glob("cache/texts/*/texts.bin")).write_bytes(b"on")
    assert _all(open_mono(paths, "en", BYTE, cache_dir=tmp_path / "cache")) == [["one"], ["two"]]


def test_an_overlong_side_is_truncated_and_counted(tmp_path):
    options = LineOptions(8, max_source_words=2)
    sides = _file(tmp_path, "s", ["a b c", "a", "a"]), _file(tmp_path, "t", ["x", "x" * 9, "x" * 8])
    lines = open_parallel(*sides, ("en", "de"), BYTE, options)
    assert (lines.overlong, lines.lengths(np.arange(3)).tolist()) == (2, [[3, 1], [1, 8], [1, 8]])
    maker = ExampleMaker(TokenLayout("mbart", BYTE), options, Noise())
    made = [maker.make(texts, lines.langs, 0) for texts in _all(lines)]
    assert [example.truncated for example in made] == [True, True, False]
    assert (BYTE.decode(made[0].source), BYTE.decode(made[1].target)) == ("a b</s><2en>", "<2de>xxxxxxxx</s>")


def test_windows_lose_nothing(tmp_path):
    draw = random.Random(0)
    texts = [
        " ".join("".join(draw.choices("aé東", k=draw.randint(1, 9))) for _ in range(n)) for n in range(1, 30)
    ]
    lines = open_mono(_file(tmp_path, "a", texts), "en", BYTE, LineOptions(16, max_words=3, windows=True))
    parts = [text for (text,) in _all(lines)]
    assert "".join(parts).replace(" ", "") == "".join(texts).replace(" ", "")
    assert not lines.overlong and max(len(part.encode()) for part in parts) == 16
    options = LineOptions(8, windows=True, window_delimiter="|")
    assert _all(open_mono(_file(tmp_path, "b", ["a b|c d|e f"]), "en", BYTE, options)) == [
        ["a b|c d|"],
        ["e f"],
    ]


def test_sentences():
    text = "It rains. Does it? यह है। हाँ। 你好。「是。」好"
    expected = ["It rains.", "Does it?", "यह है।", "हाँ।", "你好。", "「是。」", "好"]
    assert sentence_splitter(None, [text])(text) == expected
    assert sentence_splitter("</s>", [])("a. b </s> c</s> d </s>") == ["a. b", "c</s> d"]


def test_document_noise_is_what_was_configured():
    sentences = [" ".join(f"{letter}{n}" for n in range(30)) for letter in "abc"]
    orders, masked = Counter(), 0
    for key in range(1000):
        source, target = _made("\n".join(sentences), key, {"documents": True}, ratio=[0.35])
        assert source.endswith("</s><2en>") and target == f"<2en>{' '.join(sentences)}</s>"
        words = source.removesuffix("</s><2en>").replace("[MASK]", "").split()
        orders["".join(dict.fromkeys(word[0] for word in words))] += 1
        masked += 90 - len(words)
    assert {"".join(order) for order in itertools.permutations("abc")} <= orders.keys()
    assert masked / 90_000 == pytest.approx(0.35, abs=0.02)
    assert {_made("a", key, {"documents": True})[1] for key in range(20)} == {"<2en>a</s>"}


def test_a_long_document_starts_at_a_sentence_that_leaves_enough():
    text, options = "a b\nc d\ne f\ng h", {"documents": True, "max_words": 3}
    found = {_made(text, key, options, ratio=[0])[1] for key in range(50)}
    assert found == {f"<2en>{words}</s>" for words in ("a b c", "c d e", "e f g")}
    found = {_made(text, key, {"documents": True, "max_tokens": 9}, ratio=[0])[1] for key in range(50)}
    assert found == {f"<2en>{words}</s>" for words in ("a b c d", "c d e f", "e f g h")}


def _unmasked(source, listed):
    spans = listed.split("<s>")
    assert spans.pop() == "" and len(spans) == source.count("[MASK]")
    return source.replace("[MASK]", "{}").format(*spans)


def test_the_span_objectives_are_two_halves_of_the_text():
    text = " ".join(WORDS)
    for key in range(100):
        source, target = _made(text, key, objective="span_prediction", ratio=[0.1, 0.6])
        assert _unmasked(source.removesuffix("</s><2en>"), target[5:-4]) == text
        listed, whole = _made(text, key, objective="span_to_sentence", ratio=[0.1, 0.6])
        assert (listed.removesuffix("</s><2en>"), whole[5:-4]) == (target[5:-4], text)
        assert _made(text, key, future=True)[0].startswith(" ".join(WORDS[:20]))


def test_ul2():
    text, shares = " ".join(WORDS * 5), {}
    for key in range(300):
        source, target = _made(text, key, objective="ul2")
        marker, source, target = source[:3], source[3:], target.removeprefix("<s>").removesuffix("</s>")
        assert (source.replace("[MASK]", target) if marker == "<S>" else _unmasked(source, target)) == text
        shares.setdefault(marker, []).append(len(target.split()) / 200)
    assert np.mean(shares["<R>"]) == pytest.approx(0.16, abs=0.02) and np.mean(shares["<X>"]) > 0.3
    assert 0.25 <= min(shares["<S>"]) < max(shares["<S>"]) <= 0.5
    short = {
        _made("a b c d e f g", key, objective="ul2", ul2_styles="X", ul2_x_styles=["LL"])[0]
        for key in range(30)
    }
    assert {len(source.replace("[MASK]", "").split()) for source in short} <= {6, 7}
    assert not _made(text, objective="ul2", ul2_token=False)[0].startswith("<")
    source, target = _made([text, "x"], langs=("en", "de"), objective="ul2", parallel_sources="always")
    assert "[MASK]" in source and source.endswith("</s><2en>") and target == "<2de>x</s>"


def test_no_noise_passes_the_limit_or_cuts_off_a_separator():
    for key, objective in itertools.product(range(100), ("span_prediction", "span_to_sentence", "ul2")):
        maker = ExampleMaker(TokenLayout("mbart", BYTE), LineOptions(12), Noise(objective, [0.9], 1))
        source, target, _ = maker.make([" ".join("abcdefghijkl")], ["en"], key)
        assert max(len(source), len(target) - 1) <= 14
        if objective == "span_prediction":
            assert source.count(BYTE.mask_id) == target.count(BYTE.bos_id)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("same_language", [True, False]), ("always", [True, True]), ("never", [False, False])],
)
def test_which_parallel_sources_are_masked(policy, expected):
    sources = [
        _made([" ".join(WORDS), "x"], langs=("en", to), parallel_sources=policy)[0] for to in ("en", "de")
    ]
    assert ["[MASK]" in source for source in sources] == expected


def test_a_script_without_spaces_is_noised_by_subword():
    text = "".join(map(chr, range(0x4E00, 0x4E40)))
    tokenizer = load_tokenizer("char", alphabet=lambda: text + "a", langs=["en"])
    left = [len(set(_made(text, key, tokenizer=tokenizer)[0]) & set(text)) for key in range(100)]
    assert np.mean(left) / 64 == pytest.approx(0.68, abs=0.03)


@pytest.mark.parametrize("model", ["bpe", "unigram", "sentencepiece bpe", "sentencepiece unigram"])
def test_subword_sampling_keeps_the_text_and_follows_the_key(model, tmp_path):
    texts = list(read_lines([TEXT]))
    if " " in model:
        (tmp_path / "a.model").write_bytes(train_sentencepiece(texts, 400, model.split()[1]))
        tokenizer = load_tokenizer(tmp_path / "a.model")
    else:
        tokenizer, _ = train_tokenizer({"en": texts}, 600, model=model)
    text = "the wrapped paragraph contains whitespace"

    def cuts(strength):
        maker = ExampleMaker(TokenLayout("bart", tokenizer), LineOptions(), Noise(subword_sampling=strength))
        return [tuple(maker.make([text, text], ("a", "b"), key).target[2:-1]) for key in range(30)]

    assert cuts(0.2) == cuts(0.2) and len(set(cuts(0.2))) > 10
    assert {tokenizer.decode(ids) for ids in cuts(0.2)} == {text}
    assert set(cuts(1e-9 if model.endswith("bpe") else 1e3)) == {tuple(tokenizer.encode(text))}


@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_hindi_and_vietnamese_survive(model):
    files = {lang: [shared_file(f"alt/dev.{lang}")] for lang in ("hi", "vi")}
    texts = {lang: list(read_lines(paths)) for lang, paths in files.items()}
    tokenizer, _ = train_tokenizer(texts, 1500, model=model, langs=list(files), sample_chars=60_000)
    lines = open_parallel(files["hi"], files["vi"], list(files), tokenizer)
    maker = ExampleMaker(TokenLayout("mbart", tokenizer), LineOptions(), Noise())
    made = [maker.make(pair, lines.langs, 0)[:2] for pair in _all(lines)]
    decoded = [tuple(tokenizer.decode(ids, skip_special=True) for ids in sides) for sides in made]
    assert decoded == [pair for pair in zip(*texts.values(), strict=True) if all(pair)] and len(decoded) > 900


def test_an_unknown_language_is_an_error():
    for lang in ("fr", "</s>"):
        with pytest.raises(DataError, match=r"no tag for the language.*it has de, en"):
            _made("a", langs=[lang])


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    draw, folder = random.Random(0), tmp_path_factory.mktemp("lines")
    texts = [["x" * draw.randint(1, 60) for _ in range(size)] for size in (640, 20)]
    return [
        open_mono(_file(folder, lang, own), lang, BYTE) for lang, own in zip(("en", "de"), texts, strict=True)
    ]


@pytest.mark.parametrize("order", ["shuffled", "sorted", "bucketed"])
def test_batches_keep_their_budget_and_an_epoch_has_each_example_once(corpora, order):
    plan, seen, cells = BatchPlan(corpora, Batching(None, 300, order, [20, 40]), seed=1), [], 0
    for batch in itertools.takewhile(lambda _: len(seen) < 660, map(plan.__getitem__, itertools.count())):
        own = list(zip(batch.corpora, batch.numbers, strict=True))
        lengths = [int(corpora[corpus].lengths(np.array([number]))[0, 0]) for corpus, number in own]
        assert batch.longest == max(lengths) + 2 and len(own) * batch.longest <= 300
        assert order != "bucketed" or len({min(length // 20, 2) for length in lengths}) == 1
        seen.extend(own)
        cells += len(own) * max(lengths) - sum(lengths)
    assert len(set(seen)) == len(seen) == 660
    assert cells < {"shuffled": 20000, "bucketed": 7000, "sorted": 500}[order]


def test_temperature_sets_the_shares_and_a_bookmark_finds_any_batch(corpora):
    plan = BatchPlan(corpora, Batching(10), seed=1, temperature=5)
    drawn = Counter(corpus for number in range(660) for corpus in plan[number].corpora)
    assert drawn[0] / drawn[1] == pytest.approx(math.pow(32, 1 / 5), rel=1e-3)
    resumed = BatchPlan(corpora, Batching(10), seed=1, temperature=5, bookmark=plan.bookmark_at(500))
    for number in (500, 659, 3):
        assert resumed[number].numbers.tolist() == plan[number].numbers.tolist()
    assert (
        BatchPlan(corpora, Batching(10), seed=2, temperature=5)[0].numbers.tolist()
        != plan[0].numbers.tolist()
    )


@pytest.mark.parametrize("dealt", [False, True])
def test_a_split_shares_no_example(tmp_path, dealt):
    parts = open_mono(_file(tmp_path, "a", range(100)), "en", BYTE).split([90, 0, 10], dealt=dealt)
    first, last = ([int(text) for (text,) in _all(part)] for part in parts[::2])
    assert (
        parts[1] is None
        and sorted(first + last) == list(range(100))
        and (last == list(range(90, 100))) != dealt
    )
