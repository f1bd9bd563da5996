"""Grouping subwords into words, for any kind of tokenizer."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import groupby, pairwise

import regex

from data_utils.keyed_random import KeyedRandom
from data_utils.tokenization import Tokenizer

_WITHOUT_SPACES = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class Words:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a")
        self._spelling = cache(self._after_a_word)

    def _after_a_word(self, token: int) -> str:
        """Decode a token as it reads after a word, since some tokenizers drop the space at the start of a text."""
        decode = self._tokenizer.decode
        return decode([*self._anchor, token])[len(decode(self._anchor)) :]

    def split(self, ids: Sequence[int], text: str) -> list[list[int]]:
        """Group `ids`, the subwords of `text`, into words. In a script without spaces, each subword is a word."""
        starts, after_space = [], False
        for place, token in enumerate(ids):
            spelling = self._spelling(token)
            if not place or (spelling[:1].isspace() and not after_space):
                starts.append(place)
            after_space = spelling.isspace()
        words = [list(ids[start:stop]) for start, stop in pairwise([*starts, len(ids)])]
        if text.isascii() or not _WITHOUT_SPACES.search(text):
            return words
        split_words = []
        for word in words:
            is_unspaced = _WITHOUT_SPACES.search(self._tokenizer.decode(word))
            split_words += [[token] for token in word] if is_unspaced else [word]
        return split_words


class SubwordSampler:
    """Subword regularization: samples another segmentation of each word. The text stays the same."""

    def __init__(self, tokenizer: Tokenizer, strength: float, nbest: int) -> None:
        self._cut = tokenizer.resampler(strength, nbest)
        special = tokenizer.special_tokens
        self._ids = {
            piece: number
            for piece, number in tokenizer.vocab.items()
            if piece not in special and not _BYTE_PIECE.fullmatch(piece)
        }
        self._pieces = {number: piece for piece, number in self._ids.items()}

    def resample(self, word: Sequence[int], rng: KeyedRandom) -> list[int]:
        ids: list[int] = []
        for is_text, group in groupby(word, self._pieces.__contains__):
            run = list(group)
            pieces = self._cut("".join(self._pieces[token] for token in run), rng) if is_text else [""]
            ids += [self._ids[piece] for piece in pieces] if all(p in self._ids for p in pieces) else run
        return ids
