"""How files are read, and the limits on what they may hold."""

import io
from dataclasses import dataclass

from data_utils.errors import DataError, option_name

# A JSON record or a table row is parsed whole, so it needs a bound. Plain text streams and has none.
MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 100

DOCUMENTS = ("file", "line", "paragraph")
FORMATS = ("text", "json", "csv", "tsv", "parquet", "npy")


@dataclass(frozen=True)
class ReadOptions:
    """Settings for reading raw files.

    text_key: the JSON key or table column that holds the text.
    prompt_key: an optional key or column whose text comes first and carries no loss. "" turns it off.
    document: what a document is in plain text: a "file", a "line" or a "paragraph".
    delimiter: the column separator of a table. By default the header shows it.
    encoding: the encoding of files with no byte-order mark. By default UTF-8.
    skip_bad_records: count and skip a bad record, where it would be an error.
    format: one of "text", "json", "csv", "tsv", "parquet" and "npy". By default the file's name shows it.
    quotes: whether quote marks in a table enclose cells. If not, they are text.
    """

    text_key: str = "text"
    prompt_key: str = "prompt"
    document: str = "file"
    delimiter: str | None = None
    encoding: str | None = None
    skip_bad_records: bool = False
    format: str | None = None
    quotes: bool = True

    def __post_init__(self) -> None:
        if self.document not in DOCUMENTS:
            raise DataError(
                f"{option_name('document')} is {self.document!r}; use one of {', '.join(DOCUMENTS)}."
            )
        if self.format is not None and self.format not in FORMATS:
            raise DataError(f"{option_name('format')} is {self.format!r}; use one of {', '.join(FORMATS)}.")
        if self.delimiter in ("\\t", "tab"):  # A real tab is hard to type in a shell.
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise DataError(
                f"{option_name('delimiter')} is {self.delimiter!r}; give one character such as ';', or 'tab'."
            )
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except LookupError:
                raise DataError(
                    f"{option_name('encoding')} {self.encoding!r} is unknown; "
                    "use a name such as utf-8, cp1252 or gb18030."
                ) from None
