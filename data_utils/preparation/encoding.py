"""A tokenizer, with the settings that decide how it turns documents into ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from data_utils.errors import DataError, check_choice, option_name
from data_utils.preparation.cutting import Encoder
from data_utils.preparation.markers import DocumentSplitter, MarkerCensus, separators
from data_utils.tokenization import Tokenizer, encode_continuations


@dataclass(frozen=True)
class DocumentEncoder:
    """A tokenizer with the settings of `prepare`. Special tokens are parsed only by megalm's own `Tokenizer`."""

    tokenizer: Encoder
    append_eod: bool
    prepend_bos: bool
    special_tokens: str
    prompt_encoding: str

    def __post_init__(self) -> None:
        check_choice("special_tokens", self.special_tokens, ("auto", "markers", "text"))
        check_choice("prompt_encoding", self.prompt_encoding, ("joined", "separate"))
        if self.special_tokens == "markers" and not isinstance(self.tokenizer, Tokenizer):
            raise DataError("special_tokens='markers' needs a tokenizer from load_tokenizer.")
        if self.prepend_bos and not self.start_ids:
            raise DataError(
                f"The tokenizer {self.tokenizer.name} puts no start token before a text, so there is none to "
                f"prepend. Leave out {option_name('prepend_bos')}."
            )

    def key(self) -> list[Any]:
        """Return this encoder's part of the cache key. Settings added later leave older keys unchanged."""
        key: list[Any] = [self.tokenizer.fingerprint, self.append_eod]
        later_settings = [self.start_ids, self.special_tokens, self.prompt_encoding]
        return key if later_settings == [[], "text", "separate"] else key + later_settings

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that go before each document."""
        if self.prepend_bos and isinstance(self.tokenizer, Tokenizer):
            return self.tokenizer.published_prefix
        return []

    @cached_property
    def end_ids(self) -> set[int]:
        """The ids that count as an end-of-document token when a document's own text ends with one."""
        if self.special_tokens == "markers" and isinstance(self.tokenizer, Tokenizer):
            separator_ids = [self.tokenizer.vocab[token] for token in separators(self.tokenizer)]
            return {self.tokenizer.eod_id, *separator_ids}
        return set()

    def encode_batch(self, texts: list[str]) -> Sequence[np.ndarray]:
        if isinstance(self.tokenizer, Tokenizer):
            return self.tokenizer.encode_batch(texts, parse_special=self.special_tokens == "markers")
        return self.tokenizer.encode_batch(texts)

    def encode_pairs(self, pairs: list[tuple[str, str]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each prompt, and of the text that follows it."""
        if self.prompt_encoding == "joined" and isinstance(self.tokenizer, Tokenizer):
            return encode_continuations(self.tokenizer, pairs, parse_special=self.special_tokens == "markers")
        ids = self.encode_batch([side for pair in pairs for side in pair])
        return list(zip(ids[::2], ids[1::2], strict=True))

    def census(self) -> MarkerCensus | None:
        if self.special_tokens == "auto" and isinstance(self.tokenizer, Tokenizer):
            return MarkerCensus(self.tokenizer)
        return None

    def splitter(self, is_one_text: bool) -> DocumentSplitter | None:
        """Return a splitter for one file. With `is_one_text`, separators split documents in mid-line too."""
        if self.special_tokens == "markers" and isinstance(self.tokenizer, Tokenizer):
            return DocumentSplitter(self.tokenizer, anywhere=is_one_text, keep_bare=not self.append_eod)
        return None
