"""Lines whose numbers matter: those of parallel files, and of files to translate."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from data_utils.errors import DataError
from data_utils.liveness import report_progress
from data_utils.readers.files import Inputs, file_format, find_files
from data_utils.readers.options import MAX_RECORD_CHARS, ReadOptions
from data_utils.readers.reader import open_source
from data_utils.readers.source import bad_encoding
from data_utils.readers.streams import is_valid


def read_lines(inputs: Inputs, encoding: str | None = None) -> Iterator[str]:
    """Every line, blank ones too, without the white space at its ends.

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
                unbroken = number == 1 and not line.endswith("\n")
                for own in line.removesuffix("\r").split("\r") if unbroken else [line]:
                    yield own.lstrip("\ufeff").strip()


def _check(line: str, path: Path, number: int) -> None:
    if len(line) >= MAX_RECORD_CHARS:
        raise DataError(
            f"{path}, line {number}: it is longer than {MAX_RECORD_CHARS:,} characters. Split it."
        )
    if not is_valid(line):
        raise DataError(f"{path}, line {number}: {bad_encoding()}.")


def read_pairs(source: Inputs, target: Inputs, encoding: str | None = None) -> Iterator[tuple[str, str]]:
    """Line n of each side. Unequal lengths are an error: file by file, where the sides have equally many."""
    files = find_files(source), find_files(target)
    for sides in (
        zip(*([[path] for path in own] for own in files), strict=True)
        if len(files[0]) == len(files[1])
        else [files]
    ):
        counts, last = [0, 0], ""
        for one, other in zip_longest(*(read_lines(side, encoding) for side in sides)):
            counts, last = (
                [counts[0] + (one is not None), counts[1] + (other is not None)],
                one or other or "",
            )
            if one is not None and other is not None:
                yield one, other
        if counts[0] != counts[1]:
            first, second = (", ".join(map(str, side)) for side in sides)
            raise DataError(
                f"{first} has {counts[0]:,} lines and {second} has {counts[1]:,}, so they cannot be paired. "
                + ("Check that both are whole." if last else "The longer ends with a blank line.")
            )
