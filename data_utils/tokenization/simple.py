"""The byte and character tokenizers, which need no training and no files."""

import logging
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from data_utils.errors import DataError
from data_utils.tokenization.base import Tokenizer, json_bytes
from data_utils.tokenization.spec import byte_level, byte_spellings, make_spec
from data_utils.tokenization.special import OWN_ROLES, own_special_tokens

_log = logging.getLogger(__name__)


class _UnitTokenizer(Tokenizer):
    """One token for each unit of text, then the special tokens."""

    def __init__(self, units: Sequence[str], langs: Sequence[str]) -> None:
        special = own_special_tokens(langs)
        self._langs = sorted(set(langs))
        self._tokens = [*units, *special]
        vocab = {token: number for number, token in enumerate(self._tokens)}
        super().__init__(self._kind, self._kind, vocab, special, OWN_ROLES)

    def _rules(self) -> Any:
        return self._tokens

    def _settings(self) -> dict[str, Any]:
        return {"langs": self._langs}


class ByteTokenizer(_UnitTokenizer):
    """Ids 0 to 255 are the bytes of UTF-8."""

    _kind = "byte"

    def __init__(self, langs: Sequence[str]) -> None:
        super().__init__(byte_spellings(), langs)

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return "".join(
            bytes(run).decode(errors="replace") if are_bytes else "".join(self._tokens[i] for i in run)
            for are_bytes, run in groupby(ids, key=lambda number: number < 256)
        )

    def _files(self) -> dict[str, bytes]:
        model = {"type": "BPE", "vocab": self._vocab, "merges": []}
        stage = byte_level(use_regex=False)
        return {
            "tokenizer.json": json_bytes(make_spec(model, self._special, pre_tokenizer=stage, decoder=stage))
        }


class CharTokenizer(_UnitTokenizer):
    """One id for each character of an alphabet. Any other character becomes `<unk>`, with a warning."""

    _kind = "char"

    def __init__(self, alphabet: str, langs: Sequence[str]) -> None:
        if not alphabet:
            raise DataError("The char tokenizer found no characters. Give it training files that hold text.")
        self._alphabet = "".join(sorted(set(alphabet)))
        super().__init__(self._alphabet, langs)
        known = _code_points(self._alphabet)
        # The entry after the last known character stands for all that lie above it.
        self._id_of = np.full(known[-1] + 2, self.unk_id, np.int32)
        self._id_of[known] = np.arange(len(known))
        self._warned = False

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encoded = [self._id_of.take(_code_points(text), mode="clip") for text in texts]
        if encoded and not self._warned:
            self._warn_of_unknown(texts, np.concatenate(encoded))
        return encoded

    def _warn_of_unknown(self, texts: list[str], ids: np.ndarray) -> None:
        unknown = np.flatnonzero(ids == self.unk_id)
        if len(unknown):
            self._warned = True
            _log.warning(
                "The character %r is not in the char tokenizer's alphabet. It and others like it become "
                "<unk>; the byte tokenizer has no such gaps.",
                "".join(texts)[unknown[0]],
            )

    def _decode(self, ids: list[int]) -> str:
        return "".join(self._tokens[number] for number in ids)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "alphabet": self._alphabet}

    def _files(self) -> dict[str, bytes]:
        model = {"type": "BPE", "vocab": self._vocab, "merges": [], "unk_token": OWN_ROLES["unk"]}
        return {"tokenizer.json": json_bytes(make_spec(model, self._special, decoder={"type": "Fuse"}))}


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
