"""Reading CSV, TSV, Parquet and Arrow files, with one document in each row."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from data_utils.errors import DataError, suggest
from data_utils.readers.files import file_format
from data_utils.readers.list_fields import MASK_KEY, joined_lines, token_record
from data_utils.readers.options import MAX_RECORD_CHARS
from data_utils.readers.source import (
    TOO_LARGE,
    Record,
    Source,
    TokenRecord,
    bad_encoding,
    matching_names,
    no_such_key,
)
from data_utils.readers.streams import import_extra, is_valid

_HEADER_SEARCH_LINES = 20
_HEADER_CHARS = 2**20
_BATCH_ROWS = 256


def read_table(source: Source) -> Iterator[Record]:
    # The limit is global to the process, so it is only ever raised. `_Lines` holds ours.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS + 1))
    header, dialect, header_line = find_header(source)
    text_column, prompt_column = _columns(header, source)
    lines = _Lines(source, header_line)
    rows = csv.reader(lines, strict=True, **dialect)
    width = None  # Of the first row, which shows whether rows end in a separator.
    while True:
        number = lines.start_row()
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"the quote marks do not pair up ({error}). If they are just text, {_unquoted_fix()}"
            if lines.number > number:  # Skipping would lose the good rows that an open quote swallowed.
                raise DataError(f"{source.path}, line {number}: {problem}.") from None
            source.bad_record(number, problem)
            continue
        if not any(map(str.strip, row)):
            source.counts["empty_records"] += 1
        elif _normalized(row) == _normalized(header):
            continue  # Files that were joined with `cat` repeat the header.
        elif width is None and _follows_a_title(row, header, source):
            header = row
            text_column, prompt_column = _columns(header, source)
        elif not _fits(row, header, text_column, width):
            source.bad_record(
                number,
                f"the row has {len(row)} cells and the header {len(header)}. "
                f"Text that holds {dialect['delimiter']!r} or a line break needs quote marks around it",
            )
        elif lines.number > number and dialect["delimiter"] == "\t" and _joins_rows(row):
            raise DataError(
                f"{source.path}, line {number}: a quote mark joins this row with the next. If quote marks are "
                f"just text, {_unquoted_fix()}."
            )
        else:
            width = width or len(row)
            prompt = row[prompt_column] if prompt_column is not None and prompt_column < len(row) else ""
            if is_valid(row[text_column]) and is_valid(prompt):
                yield Record(row[text_column], prompt)
            else:
                source.bad_record(number, bad_encoding())


def _normalized(row: Sequence[str]) -> list[str]:
    return [cell[:200].lstrip("\ufeff").strip().lower() for cell in row]


def _names_text(row: Sequence[str], source: Source) -> bool:
    return bool(matching_names(row, source.options.text_key))


def _follows_a_title(row: Sequence[str], header: Sequence[str], source: Source) -> bool:
    """Whether `row` is the real header, and `header` only a title such as "Text"."""
    return not any(map(str.strip, header[1:])) and _names_text(row, source) and len(row) > 1


def _fits(row: Sequence[str], header: Sequence[str], text_column: int, usual_width: int | None) -> bool:
    """Empty cells may be added or dropped at the end, unless that could hide text that broke out of its cell."""
    if len(row) <= text_column or any(map(str.strip, row[len(header) :])):
        return False
    return len(row) in (len(header), usual_width or len(row)) or text_column == len(header) - 1


def _joins_rows(row: Sequence[str]) -> bool:
    """Whether each line of a TSV row looks like a whole row."""
    lines = "\t".join(row).split("\n")
    return len(row) > 1 and all(line.count("\t") == len(row) - 1 and line[0] != "\t" for line in lines)


def find_header(source: Source) -> tuple[list[str], dict[str, Any], int]:
    """Find the first row that names the text column. Return that row, its CSV dialect and its line number."""
    options = source.options
    delimiters = options.delimiter or ("\t,;|" if file_format(source.path, options) == "tsv" else ",\t;|")
    quoting = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    widest: list[str] = []
    above: dict[tuple[str, int], list[str]] = {}  # Lines with no empty cell, by their separator and width.
    lines = enumerate(iter(lambda: source.text.readline(_HEADER_CHARS), ""), 1)
    for number, line in itertools.islice((item for item in lines if item[1].strip()), _HEADER_SEARCH_LINES):
        if line.lower().startswith("sep=") and len(line) == len("sep=;\n"):  # Excel's hint.
            delimiters = options.delimiter or line[4]
            continue
        for delimiter in delimiters:
            # A header written "id, text" shows that the space belongs to the separator.
            padded = 0 < line.count(delimiter) == line.count(delimiter + " ")
            dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": padded}
            header = next(csv.reader([line], **dialect))
            if _names_text(header, source):
                if len(header) > 1 and (earlier := above.get((delimiter, len(header)))):
                    raise DataError(
                        f"{source.path}: {no_such_key(options.text_key, earlier, 'column')}. If the header is "
                        f"line {number}, remove the lines above it."
                    )
                return header, dialect, number
            # Cells of one word each look like column names, and not like a title.
            if all(cell.strip() and " " not in cell for cell in header):
                above.setdefault((delimiter, len(header)), header)
            if number <= 3 and delimiter == max(delimiters, key=line.count) and len(header) > len(widest):
                widest = header
    separator_fix = suggest(
        "an unusual separator needs {}",
        "delimiter",
        otherwise="the separator must be a comma, tab, semicolon or bar",
    )
    raise DataError(
        f"{source.path}: {no_such_key(options.text_key, widest, 'column')}. "
        f"The header must be in the first {_HEADER_SEARCH_LINES} lines; {separator_fix}."
    )


def _unquoted_fix() -> str:
    return suggest("use {}", "quotes", False, otherwise="double them, and put the cell in quote marks")


def _columns(names: Sequence[str], source: Source) -> tuple[int, int | None]:
    """The positions of the text column and, if there is one, the prompt column."""
    texts = matching_names(names, source.options.text_key)
    prompts = [name for name in matching_names(names, source.options.prompt_key) if name not in texts]
    if not texts:
        raise DataError(f"{source.path}: {no_such_key(source.options.text_key, names, 'column')}.")
    for found in (texts, prompts):
        if len(found) > 1:
            raise DataError(
                f"{source.path}: {len(found)} columns are named {found[0]!r}. Rename all but one."
            )
    return names.index(texts[0]), names.index(prompts[0]) if prompts else None


class _Lines:
    """Feeds the csv module, counting lines and refusing a row that outgrows the limit."""

    def __init__(self, source: Source, lines_read: int) -> None:
        self._source = source
        self._room = 0
        self._row_start = self.number = lines_read

    def start_row(self) -> int:
        self._room = MAX_RECORD_CHARS + 1  # The line end is free.
        self._row_start = self.number + 1
        return self._row_start

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._source.text.readline(self._room + 1)
        if not line:
            raise StopIteration
        self.number += 1
        self._room -= len(line)
        if self._room < 0:
            raise DataError(
                f"{self._source.path}, line {self._row_start}: {TOO_LARGE}. "
                "An unclosed quote mark does this too."
            )
        return line


class Batches(NamedTuple):
    """The schema of a Parquet or Arrow file, and a function that yields its rows in batches with the named columns."""

    schema: Any
    read: Callable[[list[str]], Iterator[Any]]


@contextmanager
def parquet_batches(source: Source) -> Iterator[Batches]:
    arrow = import_extra("pyarrow", source.path)
    parquet = import_extra("pyarrow.parquet", source.path)
    try:
        # Without these two settings pyarrow holds a whole row group, which may be the whole file.
        file = parquet.ParquetFile(source.raw, buffer_size=2**20, pre_buffer=False)
        yield Batches(
            file.schema_arrow, lambda names: file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)
        )
    except arrow.ArrowException as error:
        raise DataError(f"{source.path} is not a readable Parquet file: {error}") from None


@contextmanager
def arrow_batches(source: Source) -> Iterator[Batches]:
    """Open Arrow's stream format, which the `datasets` library writes, or its file format, also called Feather."""
    arrow = import_extra("pyarrow", source.path)
    try:
        if source.binary.peek(6).startswith(b"ARROW1"):
            reader = arrow.ipc.open_file(source.binary)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = arrow.ipc.open_stream(source.binary)
        yield Batches(
            reader.schema, lambda names: (batch.select(names) for batch in _checked_slices(batches))
        )
    except arrow.ArrowException as error:
        raise DataError(f"{source.path} is not a readable Arrow file: {error}") from None


def read_columnar(
    open_batches: Callable[[Source], AbstractContextManager[Batches]], source: Source
) -> Iterator[Record | TokenRecord]:
    arrow = import_extra("pyarrow", source.path)
    with open_batches(source) as batches:
        columns = _arrow_columns(batches.schema, source, arrow)
        yield from _batch_records(batches.read(list(filter(None, columns))), columns, source, arrow)


def _checked_slices(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # Arrow's reader trusts the offsets in the file.
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))


class _ArrowColumns(NamedTuple):
    text: str
    prompt: str | None
    mask: str | None


def _arrow_columns(schema: Any, source: Source, arrow: Any) -> _ArrowColumns:
    text, prompt = _columns(schema.names, source)
    item_type = _item_type(schema.types[text], arrow)
    has_mask = MASK_KEY in schema.names and item_type is not None and arrow.types.is_integer(item_type)
    return _ArrowColumns(
        schema.names[text], None if prompt is None else schema.names[prompt], MASK_KEY if has_mask else None
    )


def _item_type(kind: Any, arrow: Any) -> Any:
    """The type of a list's items, or None for any other type."""
    is_list = isinstance(kind, arrow.ListType | arrow.LargeListType | arrow.FixedSizeListType)
    return kind.value_type if is_list else None


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_").startswith(("string", "binary", "null"))


def _batch_records(
    batches: Iterable[Any], columns: _ArrowColumns, source: Source, arrow: Any
) -> Iterator[Record | TokenRecord]:
    number = 0
    for batch in batches:
        absent = [None] * len(batch)
        texts = _text_cells(batch.column(columns.text), columns.text, source, arrow)
        prompts = (
            _cells(batch.column(columns.prompt), columns.prompt, source, arrow) if columns.prompt else absent
        )
        masks = batch.column(columns.mask).to_pylist() if columns.mask else absent
        for cells in zip(texts, prompts, masks, strict=True):
            number += 1
            record = _row_record(columns.text, *cells)
            if isinstance(record, str):
                source.bad_record(number, record, unit="row")
            else:
                yield record


def _text_cells(column: Any, name: str, source: Source, arrow: Any) -> list[Any]:
    """The text column may also hold lists, of token ids or of lines."""
    item_type = _item_type(column.type, arrow)
    if item_type is not None and arrow.types.is_integer(item_type):
        return column.to_pylist()
    if item_type is not None and _is_text(item_type):
        return column.cast(arrow.large_list(arrow.large_binary())).to_pylist()
    return _cells(column, name, source, arrow)


def _cells(column: Any, name: str, source: Source, arrow: Any) -> list[bytes | None]:
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not _is_text(column.type):
        option = "text_key" if matching_names([name], source.options.text_key) else "prompt_key"
        fix = suggest("Name another column ({}).", option, otherwise="Rename that column, or make it text.")
        raise DataError(f"{source.path}: column {name!r} holds {column.type}, not text. {fix}")
    # As bytes, so that one cell of bad UTF-8 is one bad record.
    return column.cast(arrow.large_binary()).to_pylist()


def _row_record(name: str, cell: Any, prompt: bytes | None, mask: Any) -> Record | TokenRecord | str:
    """Return the record that a row holds, or a string that says what is wrong with it."""
    if cell is None:
        return f"{name!r} is null, not a string"
    try:
        if isinstance(cell, bytes):
            text = cell.decode()
        else:
            text = joined_lines(name, [item.decode() if isinstance(item, bytes) else item for item in cell])
        if isinstance(text, list):
            return token_record(name, text, prompt, mask)
        record = Record(text, (prompt or b"").decode())
    except UnicodeDecodeError:
        return "the text is not valid UTF-8"
    return TOO_LARGE if len(record.text) + len(record.prompt) > MAX_RECORD_CHARS else record
