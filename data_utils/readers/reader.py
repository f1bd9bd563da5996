"""The entry points for reading files of every format."""

import logging
import lzma
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path

from data_utils.errors import DataError, no_options, option_name, options_spelled_by, suggest, text_needed
from data_utils.liveness import report_progress
from data_utils.readers.conversations import (
    CONVERSATION_FORMATS,
    Conversation,
    keyed_records,
    messages_key,
    read_conversations,
)
from data_utils.readers.files import Inputs, file_format, find_files
from data_utils.readers.json_records import read_json
from data_utils.readers.npy import read_npy
from data_utils.readers.options import MAX_RECORD_CHARS, ReadOptions
from data_utils.readers.plain import JSON_START, read_plain
from data_utils.readers.raw_tokens import read_raw_tokens
from data_utils.readers.source import Record, Source, TokenRecord, matching_names
from data_utils.readers.streams import is_valid
from data_utils.readers.tables import arrow_batches, parquet_batches, read_columnar, read_table
from data_utils.remote import AnyPath

_log = logging.getLogger(__name__)

_PIECE_CHARS = 2**19
_SNIFFED_CHARS = 4096
_SNIFFED_RECORDS = 20
_SNIFFED_FILES = 20  # Every rank of a job looks, and a corpus may have a million files.
_READERS: dict[str, Callable[[Source], Iterator[Record | TokenRecord]]] = {
    "text": read_plain,
    "json": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": partial(read_columnar, parquet_batches),
    "arrow": partial(read_columnar, arrow_batches),
    "npy": read_npy,
    "tokens": read_raw_tokens,
}


@contextmanager
def open_source(path: AnyPath, options: ReadOptions, counts: Counter[str]) -> Iterator[Source]:
    """Open a file. Within the block, disk and decompression errors are raised as DataError."""
    try:
        with path.open("rb") as raw:
            yield Source(path, raw, options, counts)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from None
        raise DataError(f"{path} is damaged or cut off: {error}. Check that it was copied in full.") from None


def read_records(source: Source) -> Iterator[Record | TokenRecord]:
    """Yield the records of a file. Documents with only white space are counted and skipped."""
    if not source.binary.peek(1):
        source.counts["empty_records"] += 1
        return
    kind = file_format(source.path, source.options)
    inside = found = False
    for record in _READERS[kind](source):
        report_progress()
        has_content = len(record.tokens) if isinstance(record, TokenRecord) else record.text.strip()
        if inside or record.continues or has_content:
            inside, found = record.continues, True
            yield record
        else:
            source.counts["empty_records"] += 1
    if not found and kind != "text":
        _log.warning("%s has no record with anything in it.", source.path)
    if source.skipped:
        _log.warning("%s: bad records skipped: %d.", source.path, source.skipped)


def _text_records(inputs: Inputs, options: ReadOptions) -> Iterator[Record]:
    for path in find_files(inputs):
        yield from file_text_records(path, options)


def file_text_records(path: AnyPath, options: ReadOptions) -> Iterator[Record]:
    """Yield the records of one file, and raise DataError if it holds token ids."""
    with open_source(path, options, Counter()) as source:
        for record in read_records(source):
            if isinstance(record, TokenRecord):
                raise text_needed(path)
            yield record


def read_texts(inputs: Inputs, options: ReadOptions = ReadOptions()) -> Iterator[str]:  # noqa: B008
    """Yield all the text of the inputs, including prompts and messages. A long document comes in several pieces."""
    for path in find_files(inputs):
        for text in _file_texts(path, options):
            for start in range(0, len(text), _PIECE_CHARS):
                yield text[start : start + _PIECE_CHARS]


def _file_texts(path: AnyPath, options: ReadOptions) -> Iterator[str]:
    if holds_conversations(path, options):
        for conversation in file_conversations(path, options):
            yield from conversation.texts()
    else:
        for record in file_text_records(path, options):
            yield from (record.prompt, record.text)


def read_documents(inputs: Inputs, options: ReadOptions = ReadOptions()) -> Iterator[Record]:  # noqa: B008
    """Yield each document of the inputs as one record."""
    parts: list[Record] = []
    for record in _text_records(inputs, options):
        parts.append(record)
        if not record.continues:
            yield Record("".join(part.text for part in parts), parts[0].prompt)
            parts = []


def read_text_file(path: str | AnyPath, encoding: str | None = None, *, keep_line_ends: bool = False) -> str:
    """Read a small text file with any byte-order mark and line ends. The text is otherwise unchanged."""
    options, file = ReadOptions(encoding=encoding), Path(path) if isinstance(path, str) else path
    # The options for reading data do not apply to a config or a hostfile, so messages must not suggest them.
    with options_spelled_by(no_options), open_source(file, options, Counter()) as source:
        if keep_line_ends:
            source.text.reconfigure(newline="")
        text = source.text.read(MAX_RECORD_CHARS + 1)
    if len(text) > MAX_RECORD_CHARS:
        raise DataError(
            f"{path} is longer than the limit of {MAX_RECORD_CHARS:,} characters. Check the name."
        )
    if not is_valid(text):
        number = next(number for number, line in enumerate(text.split("\n"), 1) if not is_valid(line))
        raise DataError(f"{path}, line {number}: this is not valid {encoding or 'UTF-8'}. Save it as UTF-8.")
    return text


def check_options_apply(files: Sequence[AnyPath], options: ReadOptions) -> None:
    """Raise DataError if an option is set that applies to none of the files."""
    tables = {"csv", "tsv"}
    keyed = {"json", "parquet", "arrow", *tables}
    formats_using = {
        "text_key": keyed,
        "prompt_key": keyed,
        "document": {"text"},
        "delimiter": tables,
        "quotes": tables,
        "encoding": {"text", "json", *tables},
        "skip_bad_records": {"text", *keyed},
        "token_dtype": {"npy", "tokens"},
        "format": set(_READERS),
    }
    formats = {file_format(path, options) for path in files}
    for name, wanted in formats_using.items():
        if getattr(options, name) != getattr(ReadOptions(), name) and not formats & wanted:
            option = option_name(name, False if name == "quotes" else None)
            or_format = suggest(", or name the inputs' format ({})", "format")
            raise DataError(
                f"{option} is for {', '.join(sorted(wanted))} files, and no input is read as one. "
                f"Leave it out{or_format}."
            )


def starts_like_json(file: AnyPath, options: ReadOptions) -> bool:
    with open_source(file, options, Counter()) as source:
        return bool(JSON_START.match(source.text.read(_SNIFFED_CHARS)))


def refuse_unnamed_json(files: Iterable[AnyPath], options: ReadOptions) -> None:
    """Raise DataError if a file looks like JSON but would be read as plain text because of its name."""
    if options.format:
        return
    plain = (file for file in files if file_format(file, options) == "text" and file.stat().st_size)
    for file in islice(plain, _SNIFFED_FILES):
        if starts_like_json(file, options):
            raise DataError(
                f"{file} looks like JSON, and its name does not say so. Give {option_name('format', 'json')} to "
                f"read its records, or {option_name('format', 'text')} to read it as it stands."
            )


def file_conversations(path: AnyPath, options: ReadOptions) -> Iterator[Conversation]:
    with open_source(path, options, Counter()) as source:
        for _, conversation in read_conversations(source):
            yield conversation


def holds_conversations(path: AnyPath, options: ReadOptions) -> bool:
    """Whether a file's first record that has either a text or messages is a conversation."""
    if file_format(path, options) not in CONVERSATION_FORMATS:
        return False
    # Whatever is wrong with the file is reported when it is read in full.
    with suppress(DataError), open_source(path, options, Counter()) as source:
        source.skipped = sys.maxsize  # So that no bad record is logged twice.
        for _, record in islice(keyed_records(source), _SNIFFED_RECORDS):
            if messages_key(record, options.text_key):
                return True
            if isinstance(record, dict) and (names := matching_names(record, options.text_key)):
                others = {key: value for key, value in record.items() if key not in names}
                if key := messages_key(others, options.text_key):
                    _warn_of_unread_messages(str(path), names[0], key)
                return False
    return False


@cache  # A job looks at its inputs several times.
def _warn_of_unread_messages(path: str, text_key: str, key: str) -> None:
    fix = suggest(" To read the conversations, give {}.", "text_key", key)
    _log.warning(
        "The records of %s have both %r and %r, and are read as plain text.%s", path, text_key, key, fix
    )
