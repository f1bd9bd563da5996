"""How files are read, and the limits on what they may hold."""

import io
from dataclasses import asdict, dataclass, field
from typing import Any

from data_utils.errors import DataError, check_choice, option_name

# A JSON record or a table row is parsed whole, so it needs a bound. Plain text streams and has none.
MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 100

DOCUMENTS = ("file", "line", "paragraph")
FORMATS = ("text", "json", "csv", "tsv", "parquet", "arrow", "npy", "tokens")
TOKEN_DTYPES = ("uint16", "uint32")


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading raw text files: their format, their encoding, and where the text is in each record.

    Attributes:
        text_key: the JSON key or table column that holds the text.
        prompt_key: the key or column of an optional prompt, which precedes the text and has no loss. "" turns it off.
        document: what counts as one document in plain text: a "file", a "line" or a "paragraph".
        delimiter: the column separator of a table. By default it is detected from the header.
        encoding: the encoding of files that have no byte-order mark. The default is UTF-8.
        skip_bad_records: skip and count malformed records, instead of raising DataError.
        format: "text", "json", "csv", "tsv", "parquet", "arrow", "npy" or "tokens". By default it is inferred from
            the extension.
        quotes: whether quote marks in a table enclose cells. If not, they are ordinary text.
        token_dtype: "uint16" or "uint32": the width of the ids in token files that have no header.
    """

    text_key: str = "text"
    prompt_key: str = "prompt"
    document: str = "file"
    delimiter: str | None = None
    encoding: str | None = None
    skip_bad_records: bool = False
    format: str | None = None
    quotes: bool = True
    token_dtype: str | None = field(default=None, repr=False)  # Released signatures show the default's repr.

    def key(self) -> dict[str, Any]:
        """Return these options as part of a cache key. An unset `token_dtype` leaves older keys unchanged."""
        return {name: value for name, value in asdict(self).items() if value or name != "token_dtype"}

    def __post_init__(self) -> None:
        check_choice("document", self.document, DOCUMENTS)
        if self.format is not None:
            check_choice("format", self.format, FORMATS)
        if self.token_dtype is not None:
            check_choice("token_dtype", self.token_dtype, TOKEN_DTYPES)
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
