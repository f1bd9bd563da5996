"""Conversations to answer: from Python values, from a file, or typed one message at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from data_utils import readers
from data_utils.errors import DataError
from data_utils.readers import Conversation
from megalm.inference.terminal import read_prompts
from megalm.runtime.errors import UserError


def as_conversation(messages: str | Sequence[Mapping[str, Any]], **keys: Any) -> Conversation:
    """Make a conversation of messages, or of the text of one user message. `keys` are a record's other keys."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    try:
        return readers.parse_conversation({"messages": list(messages), **keys})
    except DataError as error:
        raise UserError(f"In the conversation, {error}") from None


def read_chat_prompts(file: str) -> list[str | Conversation]:
    """Read a file of conversations, or else of prompts, each of which is one message of the user."""
    options, files = readers.ReadOptions(), readers.find_files(file)
    if not readers.holds_conversations(files[0], options):
        return list(read_prompts(file))
    return [conversation for path in files for conversation in readers.file_conversations(path, options)]


def with_system_prompt(prompt: str | Conversation, system: str | None) -> Conversation:
    """Return the prompt as a conversation. `system` replaces the system prompt that it has."""
    conversation = as_conversation(prompt) if isinstance(prompt, str) else prompt
    if system is None:
        return conversation
    rest = [message for message in conversation.messages if message["role"] != "system"]
    return replace(conversation, messages=[{"role": "system", "content": system}, *rest])


class Dialogue:
    """The history of an interactive chat. `fits` says whether a conversation leaves the model room to answer."""

    def __init__(self, system: str | None, fits: Callable[[Conversation], bool]) -> None:
        self._system, self._fits = system, fits
        self._messages: list[dict[str, Any]] = []

    def asking(self, question: str) -> Conversation:
        """Return the history and the question, without as many of the oldest exchanges as must make room."""
        messages = [*self._messages, {"role": "user", "content": question}]
        while True:
            conversation = with_system_prompt(Conversation(messages), self._system)
            if len(messages) == 1 or self._fits(conversation):
                return conversation
            messages = messages[2:]

    def record(self, asked: Conversation, answer: str) -> None:
        kept = [message for message in asked.messages if message["role"] != "system"]
        self._messages = [*kept, {"role": "assistant", "content": answer}]
