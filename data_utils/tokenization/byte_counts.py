"""How many bytes of UTF-8 text tokens stand for, which is the denominator of bits per byte."""

import re

import numpy as np

from data_utils.tokenization.base import Tokenizer
from data_utils.tokenization.spec import byte_spellings

_BYTE_FALLBACK = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BYTE_LEVEL = set(byte_spellings())


class ByteCounter:
    """Counts the bytes that token ids decode to. It measures each token when it first meets it.

    Attributes:
        textless_ids: the special tokens, which count no bytes. That includes the unknown token, whose text is lost.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        special = tokenizer.special_tokens
        self.textless_ids = [number for token, number in special.items() if len(token) > 1]
        self._marker_ids = [special[token] for token in tokenizer.markers]
        self._spellings = {number: token for token, number in tokenizer.vocab.items()}
        ordinary = sorted(self._spellings.keys() - special.values())
        letters = (number for number in ordinary if re.fullmatch("[a-z]+", tokenizer.decode([number])))
        self._neighbour = next(letters, ordinary[-1])
        self._lengths = np.full((tokenizer.vocab_size, 2), -1)  # [token, (within a text, at its start)]
        self._lengths[self.textless_ids] = 0

    def count(self, ids: np.ndarray, previous: np.ndarray | None = None) -> int:
        """The bytes of `ids`, each of which follows the same element of `previous`, or else starts a text.

        SentencePiece and WordPiece spell the first word of a text with a space that the text does not have.
        """
        for number in np.unique(ids[self._lengths[ids, 0] < 0]).tolist():
            self._lengths[number] = self._measure(number)
        starts = np.ones(ids.shape, bool) if previous is None else np.isin(previous, self._marker_ids)
        return int(self._lengths[ids, starts.astype(int)].sum())

    def _measure(self, number: int) -> tuple[int, int]:
        spelling, other = self._spellings.get(number, ""), self._neighbour
        if _BYTE_FALLBACK.fullmatch(spelling) and self._tokenizer.decode([number]) != spelling:
            return 1, 1
        if "\ufffd" in self._tokenizer.decode([number]) and set(spelling) <= _BYTE_LEVEL:
            return len(spelling), len(spelling)  # A part of a character, which cannot be decoded alone.
        within = self._decoded_length(other, number, other) - self._decoded_length(other, other)
        space = (
            self._decoded_length(other, number) - self._decoded_length(other) - self._decoded_length(number)
        )
        return within, within - space

    def _decoded_length(self, *ids: int) -> int:
        return len(self._tokenizer.decode(ids).encode())
