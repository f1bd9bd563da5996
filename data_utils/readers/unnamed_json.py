"""Files that hold JSON although their names do not say so."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from data_utils.errors import DataError, option_name
from data_utils.readers.files import file_format
from data_utils.readers.options import ReadOptions
from data_utils.readers.plain import JSON_START
from data_utils.readers.reader import open_source

_SNIFFED_CHARS = 4096
_SNIFFED_FILES = 20  # Every rank of a job looks, and a corpus may have a million files.


def starts_like_json(file: Path, options: ReadOptions) -> bool:
    with open_source(file, options, Counter()) as source:
        return bool(JSON_START.match(source.text.read(_SNIFFED_CHARS)))


def refuse_unnamed_json(files: Iterable[Path], options: ReadOptions) -> None:
    """Unless a format is given, such a file would be read as plain text, braces and keys included."""
    if options.format:
        return
    plain = (file for file in files if file_format(file, options) == "text" and file.stat().st_size)
    for file in islice(plain, _SNIFFED_FILES):
        if starts_like_json(file, options):
            raise DataError(
                f"{file} looks like JSON, and its name does not say so. Give {option_name('format', 'json')} to "
                f"read its records, or {option_name('format', 'text')} to read it as it stands."
            )
