"""Cutting a long document into pieces that give the same tokens as the whole.

No rule about spaces holds for every tokenizer, so the tokenizer is asked. A cut is safe where the text
after it does not change the tokens before it. The next piece is then encoded with the end of the last in
front of it, and the tokens of that overlap are dropped. So a tokenizer that marks the start of a text
(SentencePiece adds a space) or the inside of a word (WordPiece) sees what it would see in the whole.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Protocol

import numpy as np

from data_utils.indexed import TokenizerInfo

_log = logging.getLogger(__name__)

PIECE_CHARS = 2**17
_OVERLAP = 160  # Longer than any usual token, and than the longest word that WordPiece splits.
_SEARCH = 1024
_MAX_UNCUT_CHARS = 2**22
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


class EncodesText(Protocol):
    def encode_batch(self, texts: list[str]) -> Sequence[np.ndarray]: ...


class Encoder(TokenizerInfo, EncodesText, Protocol):
    """The interface of a tokenizer that `prepare` needs."""


class Cutter:
    """Cuts a text, fed in parts of any size, into pieces. Each comes with the number of leading tokens to drop."""

    def __init__(self, tokenizer: EncodesText, where: str) -> None:
        self._tokenizer = tokenizer
        self._where = where
        self._held = ""
        self._drop = 0
        self._search_at = PIECE_CHARS

    def feed(self, text: str) -> Iterator[tuple[str, int]]:
        for start in range(0, len(text), PIECE_CHARS):
            self._held += text[start : start + PIECE_CHARS]
            while len(self._held) >= self._search_at + _SEARCH + 2 * _OVERLAP:
                yield from self._cut()

    def rest(self) -> tuple[str, int]:
        return self._held, self._drop

    def _cut(self) -> Iterator[tuple[str, int]]:
        held, start = self._held, self._search_at
        word_ends = (match.start() for match in _WORD_END.finditer(held, start, start + _SEARCH))
        for place in chain(islice(word_ends, 8), range(start, start + 24)):
            if (drop := self._overlap_tokens(place)) is not None:
                yield held[:place], self._drop
                self._held, self._drop, self._search_at = held[place - _OVERLAP :], drop, PIECE_CHARS
                return
        if start < _MAX_UNCUT_CHARS:
            self._search_at += PIECE_CHARS
            return
        _log.warning(
            "%s has %d characters in a row, such as %r, with no safe place to cut. They are encoded in "
            "pieces: no text is lost, but the tokens at each cut may differ from those of the whole.",
            *(self._where, start, held[start : start + 20]),
        )
        yield held[:start], self._drop
        self._held, self._drop, self._search_at = held[start:], 0, PIECE_CHARS

    def _overlap_tokens(self, place: int) -> int | None:
        """How many tokens the overlap before this place has, or None if a cut here is not safe."""
        held = self._held
        # In a run of digits or of a repeated phrase, the borders depend on where the run starts or ends.
        # Windows that are longer by a character or two, and by one repeat, bring that out.
        shifts = [1, 2]
        if (earlier := held.rfind(held[place - 16 : place], place - _OVERLAP, place - 1)) >= 0:
            shifts.append(place - 16 - earlier)
        start, stop = place - _OVERLAP, place + _OVERLAP

        def ids(first: int, last: int) -> list[int]:
            return self._tokenizer.encode_batch([held[first:last]])[0].tolist()

        before, across = ids(start, place), ids(start, stop)
        if across[: len(before)] != before or ids(start, stop + shifts[-1])[: len(before)] != before:
            return None
        after = across[len(before) :]
        if any(ids(start - shift, stop) != ids(start - shift, place) + after for shift in shifts):
            return None
        return len(before)
