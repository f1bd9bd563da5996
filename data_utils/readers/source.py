"""The open file that each format's reader is given, and the records that it yields."""

import io
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from data_utils.errors import DataError, suggest
from data_utils.readers.files import may_be_raw_tokens
from data_utils.readers.options import MAX_RECORD_CHARS, ReadOptions
from data_utils.readers.streams import decoded, decompressed
from data_utils.remote import AnyPath

_log = logging.getLogger(__name__)

_WARNINGS_PER_FILE = 3

TOO_LARGE = (
    f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. Split it, or use plain text"
)


class Record(NamedTuple):
    """A document. With `continues`, it is part of a document that goes on in the next record."""

    text: str
    prompt: str = ""
    continues: bool = False


class TokenRecord(NamedTuple):
    """A record of token ids. If `stream` is set, end-of-document tokens separate several documents in it.

    With `is_shard`, it may end inside a document, so no end-of-document token is appended.
    """

    tokens: np.ndarray
    continues: bool = False
    stream: bool = False
    is_shard: bool = False


@dataclass
class Source:
    """An open input file, with its counts of empty and bad records."""

    path: AnyPath
    raw: io.BufferedReader
    options: ReadOptions
    counts: Counter[str]
    skipped: int = 0

    @cached_property
    def binary(self) -> io.BufferedReader:
        if self.options.token_dtype and may_be_raw_tokens(self.path, self.options):
            return self.raw  # Its first id may happen to spell gzip's magic number.
        return decompressed(self.raw, self.path)

    @cached_property
    def text(self) -> io.TextIOWrapper:
        return decoded(self.binary, self.path, self.options.encoding)

    def bad_record(self, number: int, problem: str, unit: str = "line") -> None:
        """Raise DataError for a malformed record, or only count it if `skip_bad_records` is set."""
        message = f"{self.path}, {unit} {number}: {problem}."
        if not self.options.skip_bad_records:
            or_skip = suggest(", or skip such records ({})", "skip_bad_records", True)
            raise DataError(f"{message} Fix the record{or_skip}.")
        self.counts["bad_records"] += 1
        self.skipped += 1
        if self.skipped <= _WARNINGS_PER_FILE:
            _log.warning("Skipped %s", message)


def matching_names(names: Iterable[str], key: str) -> list[str]:
    """Return the names equal to `key` or, if there are none, those that differ only in case or padding."""
    near = [name for name in names if name.strip().casefold() == key.strip().casefold()] if key else []
    return [name for name in near if name == key] or near


def no_such_key(key: str, names: Iterable[str], kind: str) -> str:
    listed = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"
    fix = suggest(
        "Name the one that holds the text ({})",
        "text_key",
        otherwise=f"Rename the one that holds the text to {key!r}",
    )
    return f"there is no {kind} {key!r} (found: {listed}). {fix}"


def bad_encoding() -> str:
    fix = suggest("name its encoding ({}, say)", "encoding", "cp1252", otherwise="save it as UTF-8")
    return f"this is not valid Unicode text. If the file is not UTF-8, {fix}"
