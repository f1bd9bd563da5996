"""Flat files of token ids: without a header, as nanoGPT and Dolma write them, or with the header of llm.c."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_utils.errors import DataError, option_name, suggest
from data_utils.readers.options import ReadOptions
from data_utils.readers.source import Source, TokenRecord
from data_utils.remote import AnyPath

NPY_MAGIC = b"\x93NUMPY"
HEAD_BYTES = 4096

_BLOCK_TOKENS = 2**18
# llm.c's header is 256 int32: a magic number, a version and the number of tokens. modded-nanogpt uses the first kind.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_FEWEST_TO_JUDGE = 16


class TokenLayout(NamedTuple):
    dtype: np.dtype
    offset: int = 0  # The size of the header.
    stated_tokens: int | None = None

    def count_tokens(self, path: AnyPath, size: int) -> int:
        """Return the number of tokens in a file of `size` bytes. Raise DataError if that size cannot be right."""
        tokens, rest = divmod(size - self.offset, self.dtype.itemsize)
        if self.stated_tokens is not None and (tokens, rest) != (self.stated_tokens, 0):
            raise DataError(
                f"{path} has {size:,} bytes, and its header calls for {self.stated_tokens:,} tokens of "
                f"{self.dtype.name}. Check that it was copied in full."
            )
        if rest:
            raise DataError(
                f"{path} has {size:,} bytes, which is no whole number of {self.dtype.name} tokens. Check "
                f"{option_name('token_dtype')}, and that the file was copied in full."
            )
        return tokens


def has_llmc_header(head: bytes) -> bool:
    return head[:8] in _LLMC_DTYPES and len(head) >= 12


def token_layout(path: AnyPath, head: bytes, options: ReadOptions) -> TokenLayout:
    """Return how a file stores its tokens, given its first `HEAD_BYTES` bytes."""
    if has_llmc_header(head):
        count = int.from_bytes(head[8:12], "little")
        return TokenLayout(np.dtype(_LLMC_DTYPES[head[:8]]), _LLMC_HEADER_BYTES, count)
    if any(head[:4] == known[:4] for known in _LLMC_DTYPES):
        raise DataError(
            f"{path} has an llm.c header that is cut off or of an unknown version. Write it again."
        )
    if options.token_dtype is None:
        raise _width_needed(path)
    if options.token_dtype == "uint16":
        halves = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2)
        # The upper half of a uint32 id is tiny, and no text has such an id at every other place only.
        if len(halves) >= _FEWEST_TO_JUDGE and halves[:, 1].max() < 16 <= np.median(halves[:, 0]):
            raise DataError(
                f"{path} seems to hold uint32: read as uint16, every other token id is 0 or close to it. Give "
                f"{option_name('token_dtype', 'uint32')}."
            )
    return TokenLayout(np.dtype(options.token_dtype).newbyteorder("<"))


def _width_needed(path: AnyPath) -> DataError:
    if path.suffix == ".bin":
        problem = (
            f"{path} has no {path.with_suffix('.idx').name} beside it. For an indexed corpus, copy that too."
        )
    else:
        problem = f"{path} is not a readable .npy file: it has no NumPy header."
    fix = suggest(
        " If it holds bare token ids, as nanoGPT and Dolma write them, state their width: {} or uint32.",
        "token_dtype",
        "uint16",
    )
    return DataError(problem + fix)


def read_raw_tokens(source: Source) -> Iterator[TokenRecord]:
    stream = source.binary
    layout = token_layout(source.path, stream.peek(HEAD_BYTES)[:HEAD_BYTES], source.options)
    size, width = len(stream.read(layout.offset)), layout.dtype.itemsize
    while data := stream.read(_BLOCK_TOKENS * width):
        size += len(data)
        if len(data) % width:
            break
        tokens = np.frombuffer(data, layout.dtype)
        yield TokenRecord(tokens, continues=bool(stream.peek(1)), stream=True, is_shard=True)
    layout.count_tokens(source.path, size)
