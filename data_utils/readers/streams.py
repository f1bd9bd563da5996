"""Decompression and decoding, both chosen by a file's first bytes."""

import bz2
import codecs
import gzip
import importlib
import io
import lzma
import re
from types import ModuleType
from typing import Any

from data_utils.errors import DataError, suggest
from data_utils.remote import AnyPath

# Bytes that do not decode become a lone surrogate, which no real text holds. The readers then find it
# in the record it belongs to, and so can name the line or skip just that record.
_MARK_BAD_BYTES = "data_utils.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HEAD_BYTES = 4096


def import_extra(module: str, path: AnyPath) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise DataError(
            f"Reading {path} needs {package}. Run `pip install {package}`, "
            'or `pip install ".[data]"` in the megalm checkout.'
        ) from None


def decompressed(raw: io.BufferedReader, path: AnyPath) -> io.BufferedReader:
    head = raw.peek(10)
    stream: Any
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif head.startswith(b"\xfd7zXZ\x00"):
        stream = lzma.LZMAFile(raw)  # noqa: SIM115
    elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        stream = bz2.BZ2File(raw)
    elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # pzstd starts with a skippable frame.
        stream = _ZstdStream(raw, import_extra("zstandard", path))
    else:
        return raw
    return io.BufferedReader(stream, 2**16)


def decoded(stream: io.BufferedReader, path: AnyPath, encoding: str | None) -> io.TextIOWrapper:
    """The stream as text, with every kind of line end turned into "\\n"."""
    head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), None)
    return io.TextIOWrapper(stream, marked or encoding or _unmarked_encoding(head, path), _MARK_BAD_BYTES)


def _unmarked_encoding(head: bytes, path: AnyPath) -> str:
    if head.startswith((b"PK\x03\x04", b"%PDF-", b"PAR1", b"ARROW1")) or head[257:263] == b"ustar\x00":
        raise _not_text(path)
    zeros = head.count(0)
    # Latin letters in UTF-16 have a zero in every other byte.
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) >= max(2, 0.9 * zeros, 0.6 * len(high_bytes)):
            return encoding
    # Other scripts have a control code there, such as 4 for Cyrillic.
    controls = sum(map(head.count, range(1, 9)))
    if controls > max(2, len(head) // 4):
        raise _not_text(path)
    if zeros <= max(8, len(head) // 20):  # Scraped text and fixed-width exports hold a stray NUL or so.
        return "utf-8"
    raise _not_text(path)


def _not_text(path: AnyPath) -> DataError:
    for_text = suggest("name its encoding ({})", "encoding", otherwise="save it as UTF-8")
    return DataError(
        f"{path} does not look like text. Unpack an archive, save a spreadsheet as CSV, and end the name of a "
        f"Parquet, Arrow or NumPy file in .parquet, .arrow or .npy. If it is text, {for_text}."
    )


def is_valid(text: str) -> bool:
    """Whether the text is free of undecodable bytes and halves of surrogate pairs."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class _ZstdStream(io.RawIOBase):
    """zstandard's own stream reader takes a file that was cut off for a whole one. This one raises."""

    def __init__(self, raw: io.BufferedReader, zstandard: ModuleType) -> None:
        self._raw = raw
        self._error = zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)  # As `zstd --long=31` needs.
        self._frame: Any = None
        self._input = b""
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            # Small reads bound the output of one call, whatever the compression ratio.
            data, self._input = self._input or self._raw.read(2048), b""
            if not data:
                if self._frame is not None:
                    raise EOFError("the zstd stream ends inside a frame")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            try:
                self._output = memoryview(self._frame.decompress(data))
            except self._error as error:
                raise OSError(str(error)) from None
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        count = min(len(buffer), len(self._output))
        buffer[:count] = self._output[:count]
        self._output = self._output[count:]
        return count
