"""Reading conversations: records with `messages`, or with ShareGPT's `conversations`. See docs/chat.md."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from data_utils.errors import DataError
from data_utils.liveness import report_progress
from data_utils.readers.files import file_format
from data_utils.readers.json_records import json_values
from data_utils.readers.options import MAX_NESTING
from data_utils.readers.source import Source, bad_encoding, matching_names
from data_utils.readers.streams import is_valid
from data_utils.readers.tables import Batches, arrow_batches, parquet_batches

Message = dict[str, Any]

_MESSAGE_KEYS = ("messages", "conversations", "conversation")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    **{role: role for role in ("system", "developer")},
}


@dataclass(frozen=True)
class Conversation:
    """Messages in transformers' form, the tools that the assistant may call, and more variables for the template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)

    def texts(self) -> Iterator[str]:
        """Yield the text of each message after its role, to train a tokenizer on."""
        for message in self.messages:
            values = [value for key, value in message.items() if key != "weight"]
            yield "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)


def messages_key(record: Any, text_key: str) -> str | None:
    """Return the key that holds a record's messages, or None. A record that has a text is no conversation."""
    if not isinstance(record, dict):
        return None
    if names := matching_names(record, text_key):
        value = record[names[0]]
        is_list_of_objects = isinstance(value, list) and value and isinstance(value[0], dict)
        return names[0] if is_list_of_objects or text_key in _MESSAGE_KEYS else None
    return next((name for key in _MESSAGE_KEYS for name in matching_names(record, key)), None)


def keyed_records(source: Source) -> Iterator[tuple[int, Any]]:
    """Yield each record of a file as JSON data, with the number of its line or row."""
    kind = file_format(source.path, source.options)
    if kind not in CONVERSATION_FORMATS:
        raise DataError(
            f"{source.path} is read as {kind}, but the first file of its source holds conversations. List it as "
            "a source of its own."
        )
    return CONVERSATION_FORMATS[kind](source)


def read_conversations(source: Source) -> Iterator[tuple[int, Conversation]]:
    """Yield the conversations of a file, each with the number of its line or row."""
    for number, record in keyed_records(source):
        report_progress()
        try:
            conversation = parse_conversation(record, source.options.text_key)
        except DataError as error:
            refuse_conversation(source, number, str(error))
        else:
            yield number, conversation


def refuse_conversation(source: Source, number: int, problem: str) -> None:
    unit = "line" if file_format(source.path, source.options) == "json" else "row"
    source.bad_record(number, problem.removesuffix("."), unit)


def parse_conversation(record: Any, text_key: str = "text") -> Conversation:
    """Bring a record into transformers' form. Raise DataError if it is malformed."""
    if (key := messages_key(record, text_key)) is None:
        raise DataError("the record is no conversation. Plain text needs a source of its own.")
    listed = _decoded(record[key], repr(key))
    if not isinstance(listed, list):
        raise DataError(f"{key!r} is {listed!a:.40}, not a list of messages.")
    messages = [_message(value, f"message {number}") for number, value in enumerate(listed, start=1)]
    if system := _value(record, "system"):
        first = _message({"role": "system", "content": system}, "'system'")
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, first)

    tools = _decoded(_value(record, "tools") or None, "'tools'")
    if tools is not None and not _are_objects(tools):
        raise DataError("'tools' must be a list of objects, each the JSON schema of a function.")
    variables = _decoded(_value(record, "chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise DataError("'chat_template_kwargs' must be an object.")
    _check_values([messages, tools, variables])
    return Conversation(messages, tools or None, variables)


def _message(value: Any, which: str) -> Message:
    if not isinstance(value, dict):
        raise DataError(f"{which} is {value!a:.40}, not an object with a role and a content.")
    message = {key: item for key, item in value.items() if item is not None}
    is_sharegpt = not matching_names(message, "role")
    speaker = _take(message, "role", "from")
    content = _take(message, "content", "value")
    if not isinstance(speaker, str) or not speaker.strip():
        raise DataError(f"{which} has no 'role', and no 'from'.")
    name = speaker.strip().lower()
    if is_sharegpt and name not in _ROLES:
        raise DataError(f"{which} is from {speaker!r:.40}. Use one of {', '.join(_ROLES)}.")

    if name == "function_call":
        calls = _decoded(content, which)
        functions = calls if isinstance(calls, list) else [calls]
        message["tool_calls"], content = [{"type": "function", "function": call} for call in functions], ""
    if calls := _decoded(message.pop("tool_calls", None) or None, f"'tool_calls' of {which}"):
        if not _are_objects(calls) or not all(map(_names_a_function, calls)):
            raise DataError(f"the tool calls of {which} must be a list of objects that each name a function.")
        message["tool_calls"] = calls

    role = _ROLES.get(name, speaker)
    if content is None and not calls:
        raise DataError(f"{which} has no 'content', and no 'value'.")
    is_text_parts = _are_objects(content) and all(isinstance(part.get("text"), str) for part in content or ())
    if not (content is None or isinstance(content, str) or is_text_parts or role in ("tool", "ipython")):
        raise DataError(f"the content of {which} is {content!a:.40}, not a string or a list of text parts.")
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"the weight of {which} is {message['weight']!a:.40}. It must be 0 or 1.")
    return {"role": role, **({} if content is None else {"content": content}), **message}


def _names_a_function(call: Mapping[str, Any]) -> bool:
    function = call.get("function", call)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _value(record: Mapping[str, Any], key: str) -> Any:
    return next((record[name] for name in matching_names(record, key)), None)


def _take(message: Message, *keys: str) -> Any:
    """Remove and return the value of the first of these keys that the message has."""
    return next((message.pop(name) for key in keys for name in matching_names(message, key)), None)


def _decoded(value: Any, which: str) -> Any:
    """Datasets often store nested values as JSON text, because a column must have a single type."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        raise DataError(f"{which} is the string {value!a:.40}, which is not valid JSON.") from None


def _check_values(value: Any, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise DataError(f"the record is nested deeper than the limit of {MAX_NESTING} levels.")
    if isinstance(value, str) and not is_valid(value):
        raise DataError(bad_encoding())
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_values(item, depth + 1)


def _columnar_rows(
    open_batches: Callable[[Source], AbstractContextManager[Batches]], source: Source
) -> Iterator[tuple[int, Any]]:
    keys = (source.options.text_key, *_MESSAGE_KEYS, "system", "tools", "chat_template_kwargs")
    with open_batches(source) as batches:
        columns = {name for key in keys for name in matching_names(batches.schema.names, key)}
        rows = (row for batch in batches.read(sorted(columns)) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield number, {name: _without_nulls(cell) for name, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    """A struct column gives each object every key that any of them has, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


CONVERSATION_FORMATS: dict[str, Callable[[Source], Iterator[tuple[int, Any]]]] = {
    "json": json_values,
    "parquet": partial(_columnar_rows, parquet_batches),
    "arrow": partial(_columnar_rows, arrow_batches),
}
