"""Finding the assistant's turns in a rendered conversation.

Most templates do not mark them, and many render a turn differently once another follows it: Qwen3 drops its
reasoning, and Mistral moves the system prompt. The lengths of partial renderings therefore cannot be trusted. We
add a probe to the end of each message's text instead, and see where it lands. A turn starts after the
generation prompt that follows the message before it, and ends with the first end token after its own text.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from data_utils.chat.template import ChatTemplate, Span, sentinel
from data_utils.errors import DataError
from data_utils.readers import Conversation, Message
from data_utils.tokenization import Tokenizer, any_of

_PROBE = sentinel()
_NUMBERED_PROBE = re.compile(rf"{_PROBE}(\d{{9}})")


class TurnFinder:
    """Finds what a model must generate in the conversations that a template renders."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._eos = tokenizer.get_command("eos").token
        self._marker = re.compile(any_of(tokenizer.markers))

    @cached_property
    def end_token(self) -> str | None:
        """The special token that ends an answer, or None if the template ends it with plain text."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        _, found, after = self._template.render(Conversation(exchange)).text.partition(_PROBE)
        if not found:
            raise DataError("the chat template leaves out the assistant's messages.")
        closing = self._closing(after, 0)
        return closing[0] if closing else None

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Return the conversation's text, and the span of each assistant turn whose weight is not 0."""
        text, spans = self._template.render(conversation)
        messages = conversation.messages
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if spans:
            spans = [self._with_end_token(text, span) for span in spans]
        else:
            text_ends = self._text_ends(conversation, text)
            for turn in turns:
                start = self._start(conversation, turn, text, text_ends)
                stop = self._stop(conversation, turn, text, text_ends)
                spans.append((max(start, spans[-1][1] if spans else 0), stop))
                if spans[-1][0] >= stop:
                    raise _not_found(turn)

        weights = [messages[turn].get("weight", 1) for turn in turns]
        if all(weights):
            return text, spans
        if len(spans) != len(turns):
            raise DataError("a weight of 0 needs one {% generation %} block for each assistant message.")
        return text, [span for span, weight in zip(spans, weights, strict=True) if weight]

    def _with_end_token(self, text: str, span: Span) -> Span:
        """Extend a {% generation %} block that stops just short of its end token."""
        start, stop = span
        closing = self._closing(text, stop)
        is_next = closing and closing[0] == self.end_token and not text[stop : closing.start()].strip()
        return (start, closing.end()) if closing and is_next and closing[0] not in text[start:stop] else span

    def _closing(self, text: str, position: int) -> re.Match[str] | None:
        """The first special token after `position`, or the EOS token if it follows that one directly."""
        first = match = self._marker.search(text, position)
        while match and match[0] != self._eos:
            match = self._marker.match(text, match.end())
        return match or first

    def _text_ends(self, conversation: Conversation, text: str) -> dict[int, int]:
        """Where each message's text ends, by its index. A message that the template leaves out has no entry."""
        messages = conversation.messages
        ends: dict[int, int] = {}
        probed = [_probed(message, f"{_PROBE}{number:09}") for number, message in enumerate(messages)]
        pieces = _NUMBERED_PROBE.split(self._render(conversation, probed) or "")
        if "".join(pieces[::2]) == text:
            position = 0
            for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
                position += len(piece)
                ends.setdefault(int(number), position)
            return ends
        # A probe has changed more than itself, as one in an empty message may. Try each on its own.
        for number, message in enumerate(probed):
            changed = self._render(conversation, [*messages[:number], message, *messages[number + 1 :]])
            if (end := _probe_position(text, changed)) is not None:
                ends[number] = end
        return ends

    def _start(self, conversation: Conversation, turn: int, text: str, text_ends: dict[int, int]) -> int:
        messages = conversation.messages
        prompt = self._render(conversation, messages[:turn], add_generation_prompt=True)
        if prompt and text.startswith(prompt):
            return len(prompt)
        if prompt and text_ends.get(turn - 1, len(text)) <= text_ends.get(turn, 0):
            before = [*messages[: turn - 1], _probed(messages[turn - 1], _PROBE)]
            changed = self._render(conversation, before, add_generation_prompt=True)
            if (position := _probe_position(prompt, changed)) is not None:
                start = text_ends[turn - 1]
                return start + _common_length(prompt[position:], text[start:])
        # No message comes before the turn, so it starts with its own text.
        probed = {**messages[turn], "content": _PROBE}
        changed = self._render(conversation, [*messages[:turn], probed, *messages[turn + 1 :]])
        if (position := _probe_position(text, changed)) is None:
            raise _not_found(turn)
        return position

    def _stop(self, conversation: Conversation, turn: int, text: str, text_ends: dict[int, int]) -> int:
        message = conversation.messages[turn]
        if turn not in text_ends:
            what = "tool calls" if "tool_calls" in message else "text"
            raise DataError(f"the chat template leaves out the {what} of message {turn + 1}.")
        closing = self._closing(text, text_ends[turn])
        if "tool_calls" in message:  # A call may hold special tokens, and may have an end token of its own.
            as_last = self._render(conversation, [*conversation.messages[:turn], _probed(message, _PROBE)])
            markers = self._marker.findall((as_last or "").partition(_PROBE)[2])
            token = markers[-1] if markers and self.end_token not in markers else self.end_token
            following = self._marker.finditer(text, text_ends[turn])
            closing = next((match for match in following if match[0] == token), None)
        if closing is None:
            raise DataError(f"the chat template puts no end token after message {turn + 1}.")
        return closing.end()

    def _render(self, conversation: Conversation, messages: list[Message], **options: bool) -> str | None:
        """Render the conversation with other messages. Return None if the template refuses them."""
        with suppress(DataError):
            return self._template.render(replace(conversation, messages=messages), **options).text
        return None


def _not_found(turn: int) -> DataError:
    return DataError(
        f"message {turn + 1} cannot be found in what the chat template renders. Enclose the assistant's turns "
        "in {% generation %} and {% endgeneration %} in the template."
    )


def _probed(message: Message, probe: str) -> Message:
    """Return the message with `probe` after its text, or after the name of the last function that it calls."""
    if calls := message.get("tool_calls"):
        function = calls[-1].get("function", calls[-1])
        function = {**function, "name": function["name"] + probe}
        last = {**calls[-1], "function": function} if "function" in calls[-1] else function
        return {**message, "tool_calls": [*calls[:-1], last]}
    return {**message, "content": _appended(message["content"], probe)}


def _appended(content: Any, probe: str) -> Any:
    if isinstance(content, str):  # Before the white space, which a template may trim.
        kept = content.rstrip()
        return kept + probe + content[len(kept) :]
    if isinstance(content, list) and content:
        return [*content[:-1], _appended(content[-1], probe)]
    if isinstance(content, dict):
        return {**content, "text": _appended(content.get("text", ""), probe)}
    return probe


def _probe_position(text: str, probed: str | None) -> int | None:
    """Where `text` and its rendering with a probe first differ, or None if the probe was not rendered."""
    if probed is None or _PROBE not in probed:
        return None
    return _common_length(text, probed.partition(_PROBE)[0])


def _common_length(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    differences = (place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
