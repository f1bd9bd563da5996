"""Cutting text into sentences, words and windows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import regex

_PUNKT_CHARS = 2_000_000
# Punkt knows the three ASCII marks, which also stand in abbreviations and numbers. The others always end.
_OTHER_END = regex.compile(
    r"(?V1)(?<=[\p{Sentence_Terminal}--[.!?]][\p{Pe}\p{Pf}]*)(?![\p{Sentence_Terminal}\p{Pe}\p{Pf}])"
)
_NO_SPACE_AFTER = regex.compile(r"[\u3000-\u303f\uff00-\uffef]")
_WORD = re.compile(r"\S+")


def sentence_splitter(delimiter: str | None, sample: Iterable[str]) -> Callable[[str], list[str]]:
    """Return a function that splits text into sentences, at line ends and at `delimiter`.

    The delimiter is dropped. Without one, NLTK's Punkt finds the boundaries, trained on the start of `sample`.
    """
    if delimiter is not None:
        pattern = re.compile(rf"(?<!\S){re.escape(delimiter.strip())}(?!\S)")
        cut: Callable[[str], Iterable[str]] = pattern.split
    else:
        from nltk.tokenize.punkt import PunktSentenceTokenizer

        texts, size = [], 0
        for text in sample:
            texts.append(text[: _PUNKT_CHARS - size])
            if (size := size + len(text)) >= _PUNKT_CHARS:
                break
        punkt = PunktSentenceTokenizer("\n\n".join(texts))

        def cut(text: str) -> Iterable[str]:
            return (part for sentence in punkt.tokenize(text) for part in _OTHER_END.split(sentence))

    return lambda text: [part.strip() for line in text.split("\n") for part in cut(line) if part.strip()]


def join_sentences(sentences: Sequence[str]) -> str:
    return "".join(s if _NO_SPACE_AFTER.match(s[-1:]) else f"{s} " for s in sentences).rstrip()


def count_words(text: str) -> int:
    return len(text.split())


def first_words(text: str, count: int | None) -> str:
    if count is None or len(text) <= 2 * count:
        return text
    for number, word in enumerate(_WORD.finditer(text), start=1):
        if number == count:
            return text[: word.end()]
    return text


def windows(pieces: Sequence[str], delimiter: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """Join pieces into the longest runs that fit. A piece that is too long is cut into words, or else characters."""
    start = 0
    while start < len(pieces):
        fitting, too_many = 0, 1
        while start + fitting < len(pieces) and fits(delimiter.join(pieces[start : start + too_many])):
            fitting, too_many = too_many, 2 * too_many
        while too_many - fitting > 1 and start + fitting < len(pieces):
            middle = (fitting + too_many) // 2
            if fits(delimiter.join(pieces[start : start + middle])):
                fitting = middle
            else:
                too_many = middle
        piece = pieces[start]
        if fitting or len(piece) == 1:
            yield delimiter.join(pieces[start : start + (fitting or 1)])
        else:
            yield from windows(piece.split(" "), " ", fits) if " " in piece else windows(piece, "", fits)
        start += fitting or 1
