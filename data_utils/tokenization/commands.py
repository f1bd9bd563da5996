"""The early Megatron-LM's tokenizers, which add special tokens ("commands") around another tokenizer's ids."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from data_utils.tokenization.base import Tokenizer

INNER_FOLDER = "text"
PARAGRAPH_END = "<|endofpiece|>"
# In the order of their ids, from 0.
LEADING_COMMANDS = {
    "pad": "<pad>",
    "eos": "<eos>",
    "bos": "<bos>",
    "unk": "<UNK>",
    "sep": "<sep>",
    "L2R": "<L2R>",
    "ENC": "<ENC>",
    "mask": "<MASK>",
}


class CommandTokenizer(Tokenizer):
    """Its ids are the tokens `before`, then the first `size` tokens of `inner`, then the tokens `after`."""

    _kind = "commands"

    def __init__(
        self,
        name: str,
        inner: Tokenizer,
        size: int,
        before: Sequence[str],
        after: Sequence[str],
        roles: Mapping[str, str],
    ) -> None:
        self._inner, self._size, self._before, self._after = inner, size, list(before), list(after)
        commands = {token: number for number, token in enumerate(before)}
        commands |= {token: len(before) + size + number for number, token in enumerate(after)}
        self._spellings = {number: token for token, number in commands.items()}
        text_tokens = {token: len(before) + number for token, number in inner.vocab.items() if number < size}
        special = [token for token in inner.special_tokens if token in text_tokens]
        super().__init__(name, inner.model, text_tokens | commands, [*special, *commands], roles)

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [ids + np.int32(len(self._before)) for ids in self._inner.encode_batch(texts)]

    def _decode(self, ids: list[int]) -> str:
        return "".join(
            "".join(map(self._spellings.__getitem__, run))
            if are_commands
            else self._inner.decode(number - len(self._before) for number in run)
            for are_commands, run in groupby(ids, key=self._spellings.__contains__)
        )

    def _rules(self) -> Any:
        return [self._inner.fingerprint, self._settings()]

    def _settings(self) -> dict[str, Any]:
        return {"size": self._size, "before": self._before, "after": self._after}

    def _files(self) -> dict[str, bytes]:
        return {f"{INNER_FOLDER}/{name}": content for name, content in self._inner._saved_files().items()}


def with_leading_commands(name: str, inner: Tokenizer, size: int) -> Tokenizer:
    return CommandTokenizer(name, inner, size, list(LEADING_COMMANDS.values()), [], LEADING_COMMANDS)


def with_paragraph_end(name: str, inner: Tokenizer) -> Tokenizer:
    roles = {**inner._roles, "eop": PARAGRAPH_END}
    return CommandTokenizer(name, inner, inner.vocab_size, [], [PARAGRAPH_END], roles)
