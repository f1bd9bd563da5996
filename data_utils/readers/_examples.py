"""Small files of examples, each with a source and a target."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.readers._files import file_format
from data_utils.readers._options import ReadOptions
from data_utils.readers._reader import open_source, read_text_file
from data_utils.readers._source import matching_names
from data_utils.readers._streams import is_valid
from data_utils.readers._tables import find_header, read_table

Pair = tuple[str, str]


def read_examples(
    path: Path,
    keys: Pair = ("source", "target"),
    parse_line: Callable[[str], Pair | None] = lambda line: None,
) -> list[dict[str, Any]]:
    """Those of a JSON lines file, with all their keys, or of a table, whose header is optional.

    Each gets "source" and "target" from `keys`. `parse_line` may read lines of a form of its own.
    """
    text, kind = read_text_file(path), file_format(path, ReadOptions())
    if kind == "json":
        examples = [
            _with_pair(record, keys, f"{path}, {place}") for place, record in _json_records(path, text)
        ]
    else:
        pairs = _under_header(path, keys) or _bare_rows(
            path, text, "," if kind == "csv" else "\t", parse_line
        )
        examples = [{"source": source.strip(), "target": target.strip()} for source, target in pairs]
    if not examples:
        raise DataError(f"{path} holds no example.")
    return examples


def _json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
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
    pair = {}
    for role, key in zip(("source", "target"), keys, strict=True):
        if len(names := matching_names(record, key)) != 1:
            raise DataError(
                f"{where}: there is no key {key!r} (found: {', '.join(list(record)[:12]) or 'none'})."
            )
        if type(value := record[names[0]]) not in (str, int) or not is_valid(str(value)):
            raise DataError(f"{where}: {key!r} is {value!a:.60}, and must be text.")
        pair[role] = str(value).strip()
    return record | pair


def _under_header(path: Path, keys: Pair) -> list[Pair] | None:
    options = ReadOptions(text_key=keys[1], prompt_key=keys[0])
    try:
        with open_source(path, options, Counter()) as source:
            if not matching_names(find_header(source)[0], keys[0]):
                return None
    except DataError:
        return None
    with open_source(path, options, Counter()) as source:
        if not (pairs := [(record.prompt, record.text) for record in read_table(source)]):
            raise DataError(f"{path} holds no example.")
        return pairs


def _bare_rows(
    path: Path, text: str, delimiter: str, parse_line: Callable[[str], Pair | None]
) -> Iterator[Pair]:
    for number, row in _rows(text.replace("\n\ufeff", "\n"), delimiter):
        if not any(map(str.strip, row)):
            continue
        if pair := parse_line(" ".join(row)):
            yield pair
        elif len(row) >= 2 and not any(map(str.strip, row[2:])):
            yield row[0], row[1]
        else:
            raise DataError(
                f"{path}, line {number}: the row has {len(row)} cell(s). It must be a source, "
                f"{'a comma' if delimiter == ',' else 'a tab'} and a target, unless a header names their columns."
            )


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Quote marks enclose cells if the whole file uses them as a spreadsheet does. Otherwise they are text."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    try:
        rows = [(reader.line_num, row) for row in reader]
        if not any("\n" in cell and "\t" in cell for _, row in rows for cell in row):
            return rows
    except csv.Error:
        pass
    return [(number, line.split(delimiter)) for number, line in enumerate(text.split("\n"), start=1)]
