"""Small files of examples, each with a source and a target."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.readers.files import file_format
from data_utils.readers.options import ReadOptions
from data_utils.readers.reader import read_text_file
from data_utils.readers.source import matching_names
from data_utils.readers.streams import is_valid

_log = logging.getLogger(__name__)

Pair = tuple[str, str]

_DEFAULT_KEYS = ("source", "target")
# A first row of nothing but these is a header, and no example.
_USUAL_NAMES = (
    "source target src tgt trg input output inputs outputs prompt completion question answer text label"
)
_COLUMN_NAMES = set(_USUAL_NAMES.split())


def read_examples(
    path: Path,
    keys: Pair = _DEFAULT_KEYS,
    parse_line: Callable[[str], Pair | None] = lambda line: None,
) -> list[dict[str, Any]]:
    """Read the examples of a JSON lines file or of a table, whose header is optional. All their keys are kept.

    Each gets "source" and "target" from `keys`. `parse_line` may read lines of a form of its own.
    """
    text, kind = read_text_file(path), file_format(path, ReadOptions())
    if kind == "json":
        records = json_records(path, text)
        examples = [_with_pair(record, keys, f"{path}, {place}") for place, record in records]
    else:
        examples = list(_table(path, text, ",\t;|" if kind == "csv" else "\t,;|", keys, parse_line))
    if not examples:
        raise DataError(f"{path} holds no example.")
    _warn_of_empty_sides(path, examples)
    return examples


def _warn_of_empty_sides(path: Path, examples: Sequence[dict[str, Any]]) -> None:
    """Only warn: such an example may be a spreadsheet's title or total, but it may also be intended."""
    if empty := [example for example in examples if not (example["source"] and example["target"])]:
        _log.warning(
            "%s has %d example(s) with an empty source or target, the first being %.60a -> %.60a. They are kept: "
            "remove any that is a title or a total.",
            *(path, len(empty), empty[0]["source"], empty[0]["target"]),
        )


def json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each value of JSON lines, or each item of an array, with its place for messages, such as "line 3"."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while True:
        start = position
        while position < len(text) and (text[position].isspace() or text[position] in ",\ufeff"):
            position += 1
        if position == len(text):
            return
        line += text.count("\n", start, position)
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", "it is too large")
            raise DataError(f"{path}, line {where}: this is not valid JSON: {cause}.") from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value
        line, position = line + text.count("\n", position, end), end


def _with_pair(record: Any, keys: Pair, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise DataError(f"{where}: an example must be an object with {keys[0]!r} and {keys[1]!r}.")
    pair, taken = {}, set()
    for role, key in zip(("source", "target"), keys, strict=True):
        if len(names := matching_names(record, key)) != 1:
            raise DataError(
                f"{where}: there is no key {key!r} (found: {', '.join(list(record)[:12]) or 'none'})."
            )
        if type(value := record[names[0]]) not in (str, int) or not is_valid(str(value)):
            raise DataError(f"{where}: {key!r} is {value!a:.60}, and must be text.")
        pair[role] = str(value).strip()
        taken.add(names[0])
    return {name: value for name, value in record.items() if name not in taken} | pair


def _table(
    path: Path, text: str, delimiters: str, keys: Pair, parse_line: Callable[[str], Pair | None]
) -> Iterator[dict[str, Any]]:
    """Yield a table's examples. The header is the first row with several cells, and is skipped where it repeats."""
    lines = text.replace("\n\ufeff", "\n").split("\n")
    if re.fullmatch(r"sep=.", lines[0], re.IGNORECASE):  # Excel's hint.
        delimiters, lines[0] = lines[0][-1], ""
    first_rows = {delimiter: _first_row_of_several_cells(lines, delimiter) for delimiter in delimiters}
    for delimiter, (start, header) in first_rows.items():
        if all(matching_names(header, key) for key in keys):
            for number, row in _rows(lines, delimiter):
                if number > start and row != header:
                    if any(row[len(header) :]) or len(row) < len(header) - header.count(""):
                        raise DataError(
                            f"{path}, line {number}: the row has {len(row)} cell(s), and the header {len(header)}."
                        )
                    cells = {name: _cell(name, cell) for name, cell in zip(header, row, strict=False) if name}
                    yield _with_pair(cells, keys, f"{path}, line {number}")
            return
    start, first = first_rows[delimiters[0]]
    names = {cell.lower() for cell in first if cell}
    if keys != _DEFAULT_KEYS or (names and names <= _COLUMN_NAMES) or not names.isdisjoint(keys):
        raise DataError(
            f"{path}, line {start or 1}: the columns must include {keys[0]!r} and {keys[1]!r} (found: "
            f"{', '.join(first[:12]) or 'none'}). Name the two that are meant, or remove the header and the names."
        )
    rows = list(_rows(lines, delimiters[0]))
    _warn_of_a_likely_header(path, [row for _, row in rows])
    for number, row in rows:
        if pair := parse_line(" ".join(row)):
            yield {"source": pair[0].strip(), "target": pair[1].strip()}
        elif len(row) < 2 or any(row[2:]):
            raise DataError(
                f"{path}, line {number}: the row has {len(row)} cell(s). It must be a source, "
                f"{'a comma' if delimiters[0] == ',' else 'a tab'} and a target, unless a header names their columns."
            )
        elif tuple(row[:2]) != keys:
            yield {"source": row[0], "target": row[1]}


def _first_row_of_several_cells(lines: Sequence[str], delimiter: str) -> tuple[int, list[str]]:
    return next(((n, row) for n, row in _rows(lines, delimiter) if sum(map(bool, row)) > 1), (0, []))


def _warn_of_a_likely_header(path: Path, rows: Sequence[Sequence[str]]) -> None:
    """Warn if only the first row consists of single words, such as `en` and `de`."""
    single_words = [all(re.fullmatch(r"[^\W\d]\w*", cell) for cell in row if cell) for row in rows]
    if single_words[1:] and single_words[0] and not any(single_words[1:]):
        _log.warning(
            "%s begins with %.60a, which is read as an example. If it is a header, name the columns that are meant.",
            *(path, rows[0]),
        )


def _cell(name: str, text: str) -> str | int:
    return int(text) if name == "category" and re.fullmatch(r"[0-9]{1,9}", text) else text


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for each row that is not blank. Quote marks enclose cells where they pair up."""
    number = 0
    while number < len(lines):
        row, taken = lines[number].split(delimiter), 1
        if '"' in lines[number]:
            rest = (lines[n] + "\n" for n in range(number, len(lines)))
            reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=True)
            with suppress(csv.Error):
                quoted = next(reader)
                # A cell with both a line break and a tab means that a stray quote mark has swallowed rows.
                if not any("\n" in cell and "\t" in cell for cell in quoted):
                    row, taken = quoted, reader.line_num
        if any(cells := [cell.strip() for cell in row]):
            yield number + 1, cells
        number += taken
