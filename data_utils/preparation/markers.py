"""Special tokens in raw text: detecting whether they are used as markers, and splitting documents at them."""

import re
from collections.abc import Iterator, Sequence

from data_utils.errors import DataError, option_name
from data_utils.readers import Record, TokenRecord
from data_utils.tokenization import END_OF_TEXT_NAMES, Tokenizer, any_of

# Corpora such as TinyStories separate their documents with this, whichever tokenizer will read them.
END_OF_TEXT = "<|endoftext|>"
_MOST_TRAILING_SPACES = 16
_CHECK_EVERY_CHARS = 2**22


def separators(tokenizer: Tokenizer) -> list[str]:
    """The tokens that end a document. A chat model's end token may only end a turn, as `<|im_end|>` does."""
    usual = [token for token in END_OF_TEXT_NAMES if token in tokenizer.special_tokens]
    return usual or [tokenizer.get_command("eod").token]


class MarkerCensus:
    """Counts the special tokens in the input, and raises DataError if the text clearly uses them as markers.

    It does so if they are widespread, and either stand at the edges of lines or occur densely. A record is a
    document, or a block of a long one. Unless the caller `can_read_markers`, the message offers only plain text.
    """

    def __init__(self, tokenizer: Tokenizer, *, can_read_markers: bool = True) -> None:
        self._can_read_markers = can_read_markers
        self._pattern = re.compile(any_of({*tokenizer.markers, END_OF_TEXT}))
        self._records = self._chars = 0
        self._marked_records = self._marked_chars = 0  # Of the records that spell a special token.
        self._mentions = self._at_line_edges = 0
        self._bare_records = 0  # Those that are nothing but a special token.
        self._example = ("", "")
        self._next_check = _CHECK_EVERY_CHARS

    def count(self, record: Record, where: str) -> None:
        text = record.prompt + record.text
        self._records += 1
        self._chars += len(text)
        if matches := list(self._pattern.finditer(text)):
            self._marked_records += 1
            self._marked_chars += len(text)
            self._mentions += len(matches)
            self._at_line_edges += sum(map(_is_at_line_edge, matches))
            self._bare_records += matches[0][0] == text.strip()
            self._example = (where, matches[0][0])
        if self._chars >= self._next_check:
            self._next_check += _CHECK_EVERY_CHARS
            self.check()

    def check(self) -> None:
        if not self._are_markers():
            return
        where, token = self._example
        as_tokens = f"Give {option_name('special_tokens', 'markers')} to read them as tokens, or"
        raise DataError(
            f"{where} seems to use special tokens such as {token} as markers: there are {self._mentions:,} in "
            f"{self._chars:,} characters. {as_tokens if self._can_read_markers else 'Remove them, or give'} "
            f"{option_name('special_tokens', 'text')} to encode them as ordinary text."
        )

    def _are_markers(self) -> bool:
        if not self._mentions:
            return False
        share = max(self._marked_records / self._records, self._marked_chars / self._chars)
        are_widespread = share >= 0.05 or (share >= 0.005 and self._marked_records >= 100)
        are_dense = self._mentions >= max(10, self._marked_chars / 10_000)
        separate_records = self._bare_records >= max(2, self._chars / 1_000_000)
        return separate_records or (are_widespread and (self._at_line_edges >= 2 or are_dense))


def _is_at_line_edge(match: re.Match[str]) -> bool:
    before = match.string[max(0, match.start() - 1) : match.start()]
    after = match.string[match.end() : match.end() + 1]
    return before in ("", "\n") or after in ("", "\n")


class DocumentSplitter:
    """Ends a document at each line that holds only a separator, and at an `<|endoftext|>` that ends a line.

    The separator stays as the document's last token, and the line breaks after it are dropped. With `anywhere`,
    `<|endoftext|>` splits documents in the middle of a line too. A separator that follows no text is dropped,
    unless `keep_bare` is set.
    """

    def __init__(self, tokenizer: Tokenizer, *, anywhere: bool, keep_bare: bool) -> None:
        self._own: Sequence[str] = separators(tokenizer)
        self._keep_bare = keep_bare
        line_end = rf"[ \t]{{0,{_MOST_TRAILING_SPACES}}}(?=\n|\Z)"
        names, end_of_text = any_of([*self._own, END_OF_TEXT]), re.escape(END_OF_TEXT)
        self._pattern = re.compile(
            rf"(?<=\n)(?:{names}){line_end}|{end_of_text}(?:{line_end}){'?' if anywhere else ''}"
        )
        self._longest_match = max(map(len, [*self._own, END_OF_TEXT])) + _MOST_TRAILING_SPACES
        self._begin_record()

    def _begin_record(self) -> None:
        self._held = "\n"  # One character that was passed on already, and then the text that was not.
        self._has_text = False  # Whether a part of the current document was passed on.
        self._follows_separator = False

    def split(self, records: Iterator[Record | TokenRecord]) -> Iterator[Record | TokenRecord]:
        for record in records:
            if isinstance(record, TokenRecord) or record.prompt:
                yield record
            else:
                yield from self._split_text(record)

    def _split_text(self, record: Record) -> Iterator[Record]:
        text, start = self._held + record.text, 1
        for match in self._pattern.finditer(text, start):
            if record.continues and match.start() >= len(text) - self._longest_match:
                break  # The next record may carry this line on.
            token = match[0].rstrip(" \t")
            separator = token if token in self._own else self._own[0]
            body = self._body(text[start : match.start()])
            if self._has_text or body.strip() or self._keep_bare:
                yield Record(body + separator)
            start, self._has_text, self._follows_separator = match.end(), False, True
        if record.continues:
            stop = max(start, len(text) - self._longest_match)
            if body := self._body(text[start:stop]):
                yield Record(body, continues=True)
                self._has_text = True
            self._held = text[stop - 1 :]
        else:
            body = self._body(text[start:])
            if self._has_text or body.strip():
                yield Record(body)
            self._begin_record()

    def _body(self, text: str) -> str:
        return text.lstrip("\n") if self._follows_separator and not self._has_text else text
