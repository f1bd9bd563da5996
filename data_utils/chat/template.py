"""Rendering a chat template in jinja's sandbox, with the variables and functions that transformers gives it."""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn

from data_utils.errors import DataError
from data_utils.readers import Conversation, Message

Span = tuple[int, int]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def sentinel() -> str:
    """A string that no text holds. It is all digits, so that filters such as `tojson` leave it as it is."""
    return str(10**29 + secrets.randbelow(9 * 10**29))


_GENERATION_EDGE, _CONTINUE_HERE = sentinel(), sentinel()


class Rendered(NamedTuple):
    text: str
    generated: list[Span]  # What the template's {% generation %} blocks gave.


@dataclass(frozen=True)
class ChatTemplate:
    """A model's chat template.

    Attributes:
        source: the template's text.
        tool_use: another template, for conversations that list tools.
        special_tokens: variables such as `eos_token`.
        today: the date that `strftime_now` gives, in ISO form. By default it is the present moment.
    """

    source: str
    tool_use: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    today: str | None = None

    def check(self) -> None:
        """Raise DataError if the template is not valid jinja."""
        _compile(self.source)

    def render(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> Rendered:
        """Render as transformers' `apply_chat_template` does. Raise DataError if the template fails."""
        template = _compile(self.tool_use if conversation.tools and self.tool_use else self.source)
        now = datetime.fromisoformat(self.today) if self.today else datetime.now()
        variables = {
            "documents": None,
            **self.special_tokens,
            **conversation.variables,
            "messages": list(map(_with_reasoning_aliases, conversation.messages)),
            "tools": conversation.tools,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": now.strftime,
        }
        try:
            pieces = template.render(variables).split(_GENERATION_EDGE)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise DataError(f"the chat template fails on this conversation: {error}") from None
        spans, position = [], 0
        for number, piece in enumerate(pieces):
            if number % 2:
                spans.append((position, position + len(piece)))
            position += len(piece)
        return Rendered("".join(pieces), spans)

    def render_unfinished(self, conversation: Conversation) -> str:
        """Render up to the end of the last message's text, as transformers' `continue_final_message` does."""
        *earlier, last = conversation.messages
        last = {**last, "content": f"{last['content']}{_CONTINUE_HERE} "}
        rendered = self.render(replace(conversation, messages=[*earlier, last])).text
        text, found, rest = rendered.rpartition(_CONTINUE_HERE)
        if not found:
            raise DataError("The chat template leaves out the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()  # The template trims its messages.


def is_template_text(value: str) -> bool:
    """Whether a string is a template itself, and not the name of a file."""
    return bool(re.search(r"\{[{%]", value))


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read a message's reasoning under different names."""
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    return (
        message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}
    )


@lru_cache(maxsize=16)
def _compile(source: str) -> Any:
    from jinja2 import TemplateSyntaxError

    try:
        return _environment().from_string(source)
    except TemplateSyntaxError as error:
        raise DataError(
            f"Line {error.lineno} of the chat template is not valid jinja: {str(error.message).rstrip('.')}."
        ) from None


@cache
def _environment() -> Any:
    from jinja2 import TemplateError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationBlock(Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.CallBlock(self.call_method("_enclose"), [], [], body).set_lineno(line)

        def _enclose(self, caller: Any) -> str:
            return f"{_GENERATION_EDGE}{caller()}{_GENERATION_EDGE}"

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        """Unlike jinja's own filter, this does not escape HTML or sort the keys."""
        layout = {key: options[key] for key in ("separators", "sort_keys") if key in options}
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    return environment
