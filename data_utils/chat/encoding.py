"""From a conversation to token ids. Only the template can place special tokens, and never a message."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from data_utils.chat.template import ChatTemplate, Span, sentinel
from data_utils.chat.turns import TurnFinder
from data_utils.errors import DataError, suggest
from data_utils.readers import Conversation
from data_utils.tokenization import Tokenizer, any_of

# While the template runs, this stands inside each special token that a message spells, and breaks it up.
_GUARD = sentinel()


class ChatEncoder:
    """A chat template with its tokenizer.

    The ids are those of transformers' `apply_chat_template`, unless a message spells a special token. That stays text.

    Attributes:
        end_id: the token that ends an answer, or None if the template ends it with plain text.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer
        self._turns = TurnFinder(template, tokenizer)
        self._marker = re.compile(f"({any_of(tokenizer.markers)})")
        self._marker_starts = {marker[:n] for marker in tokenizer.markers for n in range(1, len(marker))}
        self._longest_marker = max(map(len, tokenizer.markers), default=0)
        template.check()
        try:
            end_token = self._turns.end_token
        except DataError as error:
            raise DataError(f"Given one question and its answer, {str(error).rstrip('.')}.") from None
        self.end_id = None if end_token is None else tokenizer.special_tokens[end_token]

    def key(self) -> list[Any]:
        """Return what decides the ids of a conversation, as JSON data."""
        return [self.tokenizer.fingerprint, self.tokenizer.markers, asdict(self.template)]

    def check_trainable(self) -> None:
        if self.end_id is None:
            fix = suggest(" ({})", "chat_template")
            raise DataError(
                f"The chat template ends an answer with none of the special tokens of {self.tokenizer.name}, so "
                f"the model could not learn to stop. Give a template{fix} that ends it with {{{{ eos_token }}}}."
            )

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of a whole conversation, and for each whether it belongs to an assistant's turn."""
        return self._tokenize(*self._turns.render(self._guarded(conversation)))

    def encode_prompt(self, conversation: Conversation) -> np.ndarray:
        """Return the ids after which the model gives its next answer."""
        rendered = self.template.render(self._guarded(conversation), add_generation_prompt=True)
        return self._tokenize(rendered.text, [])[0]

    def _tokenize(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        parts = self._marker.split(text)
        if _GUARD in text:
            parts = [part.replace(_GUARD, "") for part in parts]
            spans = [
                (_unguarded_length(text[:start]), _unguarded_length(text[:stop])) for start, stop in spans
            ]
        return self.tokenizer.encode_parts(parts, spans)

    def _guarded(self, conversation: Conversation) -> Conversation:
        return Conversation(*self._guard([conversation.messages, conversation.tools, conversation.variables]))

    def _guard(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker.sub(lambda match: match[0][0] + _GUARD + self._guard(match[0][1:]), value)
        if isinstance(value, dict):
            guarded = {self._guard(key): self._guard(item) for key, item in value.items()}
            if isinstance(guarded.get("text"), str):
                guarded["text"] = self._guard_end(guarded["text"])
            return guarded
        return list(map(self._guard, value)) if isinstance(value, list) else value

    def _guard_end(self, text: str) -> str:
        """A template joins a message's text parts, so the next one could complete a special token."""
        kept = text.rstrip()
        endings = (kept[-count:] for count in range(1, self._longest_marker))
        return text if self._marker_starts.isdisjoint(endings) else kept + _GUARD + text[len(kept) :]


def _unguarded_length(text: str) -> int:
    return len(text) - len(_GUARD) * text.count(_GUARD)
