"""Reading plain text, with one document for each file, line or paragraph. Long lines are streamed in pieces."""

import logging
import re
from collections.abc import Iterator

from data_utils.errors import suggest
from data_utils.readers.source import Record, Source, bad_encoding
from data_utils.readers.streams import is_valid

_log = logging.getLogger(__name__)

JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"\n]+"\s*:')

_BLOCK_CHARS = 2**17


def read_plain(source: Source) -> Iterator[Record]:
    split = {"file": _whole_file, "line": _lines, "paragraph": _paragraphs}[source.options.document]
    return split(_blocks(source))


def _blocks(source: Source) -> Iterator[str]:
    """Yield valid text in blocks. Each ends at a line end unless the line is very long, and the last always does."""
    line = 1
    block = _read_block(source)
    if not source.options.format and JSON_START.match(block):
        fix = suggest(
            "Name its format ({}).", "format", "json", otherwise="Give it a name that ends in .jsonl."
        )
        _log.warning("%s looks like JSON but is read as plain text. %s", source.path, fix)
    while block:
        following = _read_block(source)
        if not following and not block.endswith("\n"):
            block += "\n"
        yield block if is_valid(block) else _without_bad_lines(block, line, source)
        line += block.count("\n")
        block = following


def _read_block(source: Source) -> str:
    block = source.text.read(_BLOCK_CHARS) + source.text.readline(_BLOCK_CHARS)
    return block.replace("\n\ufeff", "\n").removeprefix("\ufeff")  # Files that were joined with `cat`.


def _without_bad_lines(block: str, first_line: int, source: Source) -> str:
    kept = []
    for number, line in enumerate(re.findall(r"[^\n]*\n|[^\n]+", block), first_line):
        if is_valid(line):
            kept.append(line)
        else:
            source.bad_record(number, bad_encoding())
    return "".join(kept)


def _whole_file(blocks: Iterator[str]) -> Iterator[Record]:
    """Empty lines at both ends are dropped and one line end closes the text, however it was saved."""
    held = ""
    line_ends = 0  # Those after `held`. They are text only if more text follows.
    for block in blocks:
        if not held:
            block, line_ends = block.lstrip("\n"), 0
        body = block.rstrip("\n")
        if body:
            if held:
                yield Record(held, continues=True)
            for done in range(0, line_ends, _BLOCK_CHARS):
                yield Record("\n" * min(line_ends - done, _BLOCK_CHARS), continues=True)
            held, line_ends = body, 0
        line_ends += len(block) - len(body)
    yield Record(held + "\n")


def _lines(blocks: Iterator[str]) -> Iterator[Record]:
    rest = ""
    for block in filter(None, blocks):
        *lines, rest = block.split("\n")
        yield from map(Record, lines)
        if rest:
            yield Record(rest, continues=True)
    if rest:  # The end of a long last line was skipped as bad.
        yield Record("")


def _paragraphs(blocks: Iterator[str]) -> Iterator[Record]:
    parts: list[str] = []
    size = 0
    in_paragraph = in_line = False
    for text, _, continues in _lines(blocks):
        if in_line or continues or text.strip():
            parts.append("\n" + text if in_paragraph and not in_line else text)
            size += len(text) + 1
            in_paragraph, in_line = True, continues
            if size >= _BLOCK_CHARS:
                yield Record("".join(parts), continues=True)
                parts, size = [], 0
        elif in_paragraph:
            yield Record("".join(parts))
            parts, size, in_paragraph = [], 0, False
    if in_paragraph:
        yield Record("".join(parts))
