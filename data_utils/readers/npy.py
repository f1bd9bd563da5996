"""Reading token ids from .npy files: a flat stream, a matrix with one document in each row, or an array of arrays."""

from collections.abc import Iterator

import numpy as np

from data_utils.errors import DataError
from data_utils.readers.pickled import pickled_arrays
from data_utils.readers.raw_tokens import NPY_MAGIC, read_raw_tokens
from data_utils.readers.source import Source, TokenRecord

_BLOCK_TOKENS = 2**18


def read_npy(source: Source) -> Iterator[TokenRecord]:
    stream = source.binary
    if not stream.peek(len(NPY_MAGIC)).startswith(NPY_MAGIC):
        yield from read_raw_tokens(source)
        return
    try:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read_header(stream)
    except Exception as error:  # The header is Python syntax, and its parser raises errors of many kinds.
        raise DataError(f"{source.path} is not a readable .npy file: {error}") from None
    if dtype.kind not in "iuO" or len(shape) not in (1, 2) or min(shape) < 0:
        raise DataError(
            f"{source.path} holds {dtype} of shape {shape}. "
            "Save token ids as integers in one or two dimensions."
        )
    if dtype.kind == "O":
        yield from _ragged_documents(source)
        return
    if by_column:
        raise DataError(f"{source.path} is stored by column. Save it again with np.ascontiguousarray.")
    rows, length = shape if len(shape) == 2 else (1, shape[0])
    for _ in range(rows if length else 0):
        for start in range(0, length, _BLOCK_TOKENS):
            count = min(_BLOCK_TOKENS, length - start)
            data = stream.read(count * dtype.itemsize)
            if len(data) < count * dtype.itemsize:
                raise EOFError("it is shorter than its header says")
            yield TokenRecord(np.frombuffer(data, dtype), start + count < length, stream=len(shape) == 1)


def _ragged_documents(source: Source) -> Iterator[TokenRecord]:
    try:
        documents = pickled_arrays(source.binary)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"{source.path} is not an array of token arrays: {error}") from None
    for number, document in enumerate(documents, 1):
        if not document.size:
            source.counts["empty_records"] += 1
        elif document.ndim != 1 or document.dtype.kind not in "iu":
            raise DataError(f"{source.path}: item {number} is not a flat array of integer token ids.")
        else:
            yield TokenRecord(document)
