"""A document encoded in pieces has the tokens that the tokenizer's own library gives for the whole."""

import io
import random

import numpy as np
import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from data_utils.preparation import cutting

_rng = random.Random(0)
_WORDS = ["".join(_rng.choices("abcdeé", k=_rng.randint(1, 7))) for _ in range(200)]
_ODD = ["\n", "\n\n", "  ", "   \n ", "'s", "e\u0301", "...", "12345", "猫犬", "\t", "😀"]
TEXTS = {
    "prose": " ".join(_rng.choices(_WORDS + _ODD * 3, k=4000)),
    "one line": " ".join(_rng.choices(_WORDS, k=3000)),
    "no spaces": "".join(_rng.choices("猫犬鳥魚馬牛，。", [5, 5, 5, 5, 5, 5, 1, 1], k=9000)),
    "one word": "".join(_rng.choices("abcd", k=9000)),
    "a phrase repeated": "ab cde " * 1300,
    "runs": " ab ".join(unit * 1103 for unit in ("a", " ", "ab", "\n", "7", "abc", "a ", "=")),
    "digits": " ab ".join("".join(_rng.choices("0123456789", k=2000)) for _ in range(4)),
}
_SAMPLE = [text[start : start + 200] for text in TEXTS.values() for start in range(0, len(text), 600)]


def _trained(model, trainer, pre_tokenizer=None, normalizer=None):
    tokenizer = Tokenizer(model)
    if pre_tokenizer:
        tokenizer.pre_tokenizer = pre_tokenizer
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.train_from_iterator(_SAMPLE, trainer)
    return lambda text: tokenizer.encode(text).ids


def _bpe(pre_tokenizer=None, normalizer=None):
    trainer = trainers.BpeTrainer(vocab_size=600, max_token_length=16, show_progress=False)
    return _trained(models.BPE(), trainer, pre_tokenizer, normalizer)


def _sentencepiece(model_type):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_SAMPLE),
        model_writer=model,
        model_type=model_type,
        vocab_size=250,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


_DIGITS_IN_THREES = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
KINDS = {
    "gpt-2": lambda: _bpe(pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": lambda: _bpe(pre_tokenizers.ByteLevel(add_prefix_space=True), normalizers.NFC()),
    "llama 2": lambda: _bpe(
        None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "llama 3": lambda: _bpe(_DIGITS_IN_THREES),
    "wordpiece": lambda: _trained(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=300, special_tokens=["[UNK]"], show_progress=False),
        pre_tokenizers.BertPreTokenizer(),
        normalizers.BertNormalizer(),
    ),
    "sentencepiece bpe": lambda: _sentencepiece("bpe").encode,
}


class Library:
    def __init__(self, encode):
        self.encode = encode

    def encode_batch(self, texts):
        return [np.array(self.encode(text), np.int32) for text in texts]


@pytest.fixture(scope="module", params=KINDS)
def library(request):
    return Library(KINDS[request.param]())


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_CHARS", 701)
    monkeypatch.setattr(cutting, "_SEARCH", 64)


def cut(library, text, part=333):
    cutter = cutting.Cutter(library, "a.txt")
    pieces = [
        piece for start in range(0, len(text), part) for piece in cutter.feed(text[start : start + part])
    ]
    return [*pieces, cutter.rest()]


@pytest.mark.parametrize("name", TEXTS)
def test_pieces_give_the_tokens_of_the_whole(library, name):
    pieces = cut(library, TEXTS[name])
    assert [token for text, drop in pieces for token in library.encode(text)[drop:]] == library.encode(
        TEXTS[name]
    )
    if name in ("prose", "one line", "no spaces"):
        assert max(len(text) for text, _ in pieces) < 2000


def test_unigram_pieces_are_at_least_as_likely_as_the_whole():
    """Rounding in a running sum breaks its ties, so the library itself varies with a text's length."""
    model = _sentencepiece("unigram")
    for text in TEXTS.values():
        ours = [
            token for piece, drop in cut(Library(model.encode), text) for token in model.encode(piece)[drop:]
        ]
        whole = model.encode(text)
        assert "".join(model.id_to_piece(ours)) == "".join(model.id_to_piece(whole))
        assert sum(map(model.get_score, ours)) >= sum(map(model.get_score, whole)) - 1e-3


def test_cuts_do_not_depend_on_how_the_text_arrives(library):
    assert cut(library, TEXTS["prose"][:4000], part=17) == cut(library, TEXTS["prose"][:4000], part=10**6)


def test_a_run_with_no_safe_cut_is_bounded_and_reported(monkeypatch, caplog):
    monkeypatch.setattr(cutting, "_MAX_UNCUT_CHARS", 2000)
    pieces = cut(Library(lambda text: [len(text)]), "a" * 9000)
    assert "".join(text for text, _ in pieces) == "a" * 9000
    assert max(len(text) for text, _ in pieces) < 3000
    assert "a.txt has 2103 characters in a row" in caplog.text
