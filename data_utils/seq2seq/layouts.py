"""The positions of language tags, start tokens and end tokens in the encoder's and the decoder's input."""

from collections.abc import Sequence

from data_utils.errors import DataError
from data_utils.tokenization import Tokenizer

RESERVED = 2  # No layout adds more to a side.

# The tokens before and after the source, and before and after the target.
_LAYOUTS = {
    "mbart": ((), ("end", "tag"), ("tag",), ("end",)),
    "mbart25": ((), ("end", "tag"), ("tag",), ("end", "tag")),
    "mbart50": (("tag",), ("end",), ("end", "tag"), ("end",)),
    "bart": (("start",), ("end",), ("end", "start"), ("end",)),
}


class TokenLayout:
    """Adds the special tokens to a source or target. The decoder reads `target[:-1]` and predicts `target[1:]`."""

    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # ALBERT's tokenizer ends with [SEP], and the models on it were given these two besides.
        added = tokenizer.vocab if tokenizer.vocab.get("[SEP]") == tokenizer.eod_id else {}
        self.end_id = added.get("</s>", tokenizer.eod_id)
        self._start_id = added.get("<s>", tokenizer.bos_id)
        self._parts = _LAYOUTS[name]
        self.has_tags = "tag" in self._parts[2]

    def _ids(self, part: int, lang: str | None) -> list[int]:
        if self.has_tags and lang is None:
            raise DataError(
                "This model needs to be told the languages. Give the source and the target language."
            )
        ids = {"end": self.end_id, "tag": self.tokenizer.lang_id(lang or "") if self.has_tags else 0}
        return [self.start_id if role == "start" else ids[role] for role in self._parts[part]]

    @property
    def start_id(self) -> int:
        if self._start_id is None:
            raise DataError(f"The tokenizer {self.tokenizer.name} has no <s> token, which is needed here.")
        return self._start_id

    def source_frame(self, lang: str | None) -> tuple[list[int], list[int]]:
        """The ids before and after a source."""
        return self._ids(0, lang), self._ids(1, lang)

    def source(self, ids: Sequence[int], lang: str | None) -> list[int]:
        before, after = self.source_frame(lang)
        return [*before, *ids, *after]

    def prompt(self, lang: str | None) -> list[int]:
        """What the decoder reads before the first token of the text."""
        return self._ids(2, lang)

    def target(self, ids: Sequence[int], lang: str | None) -> list[int]:
        return [*self.prompt(lang), *ids, *self._ids(3, lang)]
