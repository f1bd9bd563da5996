"""Reading files whose line numbers matter: parallel corpora, and files to translate."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from data_utils.errors import DataError
from data_utils.liveness import report_progress
from data_utils.readers.files import Inputs, file_format, find_files
from data_utils.readers.options import MAX_RECORD_CHARS, ReadOptions
from data_utils.readers.reader import open_source
from data_utils.readers.source import bad_encoding
from data_utils.readers.streams import is_valid
from data_utils.remote import AnyPath


def read_lines(inputs: Inputs, encoding: str | None = None) -> Iterator[str]:
    """Yield every line, stripped of white space. Blank lines are kept.

    Only a line feed ends a line, as for `wc -l`. In a file that has none, a carriage return does.
    """
    options = ReadOptions(encoding=encoding)
    for path in find_files(inputs):
        if (kind := file_format(path, options)) != "text":
            raise DataError(f"{path} is named as a {kind} file, and plain text is needed, an example a line.")
        with open_source(path, options, Counter()) as source:
            source.text.reconfigure(newline="\n")
            for number, line in enumerate(iter(lambda: source.text.readline(MAX_RECORD_CHARS), ""), start=1):
                _check(line, path, number)
                report_progress()
                has_no_line_feed = number == 1 and not line.endswith("\n")
                for part in line.removesuffix("\r").split("\r") if has_no_line_feed else [line]:
                    yield part.lstrip("\ufeff").strip()


def _check(line: str, path: AnyPath, number: int) -> None:
    if len(line) >= MAX_RECORD_CHARS:
        raise DataError(
            f"{path}, line {number}: it is longer than {MAX_RECORD_CHARS:,} characters. Split it."
        )
    if not is_valid(line):
        raise DataError(f"{path}, line {number}: {bad_encoding()}.")


def read_pairs(source: Inputs, target: Inputs, encoding: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield (source line, target line), and raise DataError if the numbers of lines differ."""
    for sources, targets in aligned_groups(find_files(source), find_files(target)):
        source_lines, target_lines, last_line = 0, 0, ""
        for one, other in zip_longest(read_lines(sources, encoding), read_lines(targets, encoding)):
            source_lines += one is not None
            target_lines += other is not None
            last_line = one or other or ""
            if one is not None and other is not None:
                yield one, other
        if source_lines != target_lines:
            first, second = (", ".join(map(str, side)) for side in (sources, targets))
            raise DataError(
                f"{first} has {source_lines:,} lines and {second} has {target_lines:,}, so they cannot be paired. "
                + ("Check that both are whole." if last_line else "The longer ends with a blank line.")
            )


def aligned_groups(
    sources: list[AnyPath], targets: list[AnyPath]
) -> list[tuple[list[AnyPath], list[AnyPath]]]:
    """Align the sides file by file if they have equally many files, and otherwise as two concatenations."""
    if len(sources) != len(targets):
        return [(sources, targets)]
    return [([source], [target]) for source, target in zip(sources, targets, strict=True)]
