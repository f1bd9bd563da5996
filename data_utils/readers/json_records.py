"""Reading JSON lines, one JSON array, or a series of indented objects. The form is detected from the content."""

import json
import re
from collections.abc import Iterator
from typing import Any

from data_utils.errors import DataError, suggest
from data_utils.readers.list_fields import MASK_KEY, joined_lines, token_record
from data_utils.readers.options import MAX_NESTING, MAX_RECORD_CHARS
from data_utils.readers.source import (
    TOO_LARGE,
    Record,
    Source,
    TokenRecord,
    bad_encoding,
    matching_names,
    no_such_key,
)
from data_utils.readers.streams import is_valid

_BLOCK_CHARS = 2**16
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
# Files that were joined with `cat` have byte-order marks between their records.
_SPACE = " \t\n\ufeff"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
_KINDS = {type(None): "null", bool: "true or false", list: "a list", dict: "an object"}

# Not strict: a raw tab in a string can mean only one thing. Python limits the digits of an int, but not of a float.
_DECODER = json.JSONDecoder(
    strict=False, parse_int=lambda text: int(text) if len(text) < 640 else float(text)
)


def json_values(source: Source) -> Iterator[tuple[int, Any]]:
    """Yield each record of the file as JSON data, with the number of its first line."""
    number = 1
    while (line := source.text.readline(_BLOCK_CHARS)) and not line.strip(_SPACE):
        number += line.endswith("\n")
    start = line.strip(_SPACE)
    is_indented_object = start.startswith("{") and start.endswith(("{", "[")) and line.endswith("\n")
    if start.startswith("[") or is_indented_object:
        return _Scanner(source, line, number).values()
    return _line_values(source, line, number)


def read_json(source: Source) -> Iterator[Record | TokenRecord]:
    for number, value in json_values(source):
        record = _record(value, source)
        if not isinstance(record, str):
            yield record
        else:
            source.bad_record(number, record)


def _line_values(source: Source, line: str, number: int) -> Iterator[tuple[int, Any]]:
    readline = source.text.readline
    if not line.endswith("\n"):
        line += readline(MAX_RECORD_CHARS + 1 - len(line))
    while line:
        if len(line) > MAX_RECORD_CHARS and not line.endswith("\n"):
            source.bad_record(number, TOO_LARGE)
            while line and not line.endswith("\n"):
                line = readline(_BLOCK_CHARS)
        elif stripped := line.strip(_SPACE):
            try:
                value = _DECODER.decode(stripped)
            except json.JSONDecodeError as error:
                source.bad_record(number, f"{_invalid(error)}, column {error.colno}")
            except RecursionError:
                source.bad_record(number, _TOO_DEEP)
            else:
                yield number, value
        else:
            source.counts["empty_records"] += 1
        line = readline(MAX_RECORD_CHARS + 1)
        number += 1


def _invalid(error: json.JSONDecodeError) -> str:
    cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"this is not valid JSON: {cause} at {ascii(found) if found else 'its end'}"


def _record(value: Any, source: Source) -> Record | TokenRecord | str:
    """Return the record that a JSON value holds, or a string that says what is wrong with it."""
    if isinstance(value, str):
        return Record(value) if is_valid(value) else bad_encoding()
    if not isinstance(value, dict):
        return f"the record is {_kind(value)}, not an object or a string"
    if _is_too_deep(value):
        return _TOO_DEEP
    text_key, prompt_key = source.options.text_key, source.options.prompt_key
    if text_key not in value:
        names = matching_names(value, text_key)
        if len(names) != 1:
            return no_such_key(text_key, value, "key")
        text_key = names[0]
    text, prompt = joined_lines(text_key, value.pop(text_key)), None
    if value and (names := matching_names(value, prompt_key)):
        prompt = value[names[0]]
    if isinstance(text, list):
        return token_record(text_key, text, prompt, value.get(MASK_KEY))
    if not isinstance(text, str):
        return f"{text_key!r} is {_kind(text)}, not a string"
    if prompt is None:
        prompt = ""
    if not isinstance(prompt, str):
        hint = suggest(" ({} leaves it out)", "prompt_key", "")
        return f"{prompt_key!r} is {_kind(prompt)}, not a string{hint}"
    return Record(text, prompt) if is_valid(text) and is_valid(prompt) else bad_encoding()


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "a number")


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


class _Scanner:
    """Parses values that span lines, one at a time, from a window that slides over the file.

    After a syntax error nothing tells where the next record starts, so those cannot be skipped.
    """

    def __init__(self, source: Source, start: str, line: int) -> None:
        self._source = source
        self._window = start
        self._at = 0
        self._line = line

    def values(self) -> Iterator[tuple[int, Any]]:
        while first := self._peek():
            if first == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[tuple[int, Any]]:
        self._advance(self._at + 1)
        while (mark := self._peek()) != "]":
            if not mark:
                raise self._error("the file ends inside the array. Check that it was copied in full")
            yield self._value()
            if (mark := self._peek()) == ",":
                self._advance(self._at + 1)
            elif mark not in ("]", ""):
                raise self._error(f"this is not valid JSON: expecting ',' or ']', found {mark!r}")
        self._advance(self._at + 1)

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if (error.msg.startswith("Unterminated") or self._near_end(error.pos)) and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._error(_invalid(error)) from None
            if end - self._at > MAX_RECORD_CHARS:
                raise self._error(TOO_LARGE)
            if isinstance(value, int | float) and self._near_end(end) and self._read_more():
                continue
            line = self._line
            self._advance(end)
            return line, value

    def _near_end(self, position: int) -> bool:
        """Whether the window's edge may have cut a number, an escape or a word such as `false`."""
        return len(self._window) - position < 16

    def _peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._window, self._at)):
            self._advance(len(self._window))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._window) - self._at
        if held > MAX_RECORD_CHARS:
            raise self._error(TOO_LARGE)
        # Doubling keeps the repeated parsing of a long record linear.
        more = self._source.text.read(max(_BLOCK_CHARS, min(held, MAX_RECORD_CHARS - held)))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self._source.path}, line {self._line}: {problem}.")
