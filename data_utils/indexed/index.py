"""The .idx file. Reading and writing go block by block, so memory does not grow with the index.

All numbers are little-endian:

    magic, version, dtype code, sequence count n, border count d
    int32[n]  each sequence's length in tokens
    int64[n]  each sequence's offset in the .bin file, in bytes
    int64[d]  the sequence that starts each document, and then n
"""

import mmap
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np

from data_utils.errors import DataError
from data_utils.liveness import report_progress
from data_utils.remote import AnyPath, local_copy

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_MAX_SEQUENCE = 2**31 - 1

BLOCK = 2**16
DTYPES = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}


class Index:
    """An open .idx file. The constructor checks its header and size, and `document_ends` checks the rest."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self.local_path = path, local_copy(path)
        with open(self.local_path, "rb") as file:
            header = file.read(_HEADER.size)
        if header.startswith(b"TNTIDX"):
            raise DataError(f"{path} is in Megatron's old lazy format. Prepare it again from the text.")
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise self._damaged("it does not start with the header of a Megatron index")
        _, version, code, self.sequences, self._borders = _HEADER.unpack(header)
        if version != 1:
            raise self._damaged(f"its version is {version}, and only 1 is known")
        if code not in DTYPES:
            raise self._damaged(f"its type code {code} is not that of an integer type")
        self.dtype = DTYPES[code]
        self._offsets_at = _HEADER.size + 4 * self.sequences
        self._borders_at = self._offsets_at + 8 * self.sequences
        size, expected = path.stat().st_size, self._borders_at + 8 * self._borders
        if self.sequences and size == expected + self.sequences:
            raise DataError(f"{path} is a multimodal index, or is damaged. Only text corpora can be read.")
        if size != expected:
            raise self._damaged(f"it has {size:,} bytes where its header calls for {expected:,}")
        # Some tools never mark documents. Each sequence is then one.
        self.documents: int = self._borders - 1 if self._borders > 1 else self.sequences
        self.tokens = 0
        if self.sequences:
            last_offset = int(self._read("<i8", self._offsets_at, self.sequences - 1, 1)[0])
            last_length = int(self._read("<i4", _HEADER.size, self.sequences - 1, 1)[0])
            self.tokens = last_offset // self.dtype.itemsize + last_length

    def arrays(self, mapping: mmap.mmap) -> tuple[np.ndarray, np.ndarray | None]:
        """Views of the mapped file: each sequence's byte offset, and each document's first sequence.

        The second is None if the index marks no documents.
        """
        offsets = np.frombuffer(mapping, "<i8", self.sequences, self._offsets_at)
        if self._borders <= 1:
            return offsets, None
        return offsets, np.frombuffer(mapping, "<i8", self._borders, self._borders_at)

    def document_ends(self) -> Iterator[np.ndarray]:
        """Validate the index, and yield the token offsets at which documents end, in blocks."""
        self._check_sequences()
        if self._borders and self._read("<i8", self._borders_at, 0, 1)[0] != 0:
            raise self._damaged("its first document does not start at the first sequence")
        previous = 0
        for start in range(0, self.documents, BLOCK):
            count = min(BLOCK, self.documents - start)
            if self._borders > 1:
                borders = self._read("<i8", self._borders_at, start + 1, count)
            else:
                borders = np.arange(start + 1, start + 1 + count)
            if borders[0] < previous or borders[-1] > self.sequences or (borders[1:] < borders[:-1]).any():
                raise self._damaged("its document borders are out of order or out of range")
            previous = int(borders[-1])
            ends = np.full(count, self.tokens, np.int64)
            if inner := np.searchsorted(borders, self.sequences):
                # Mapped afresh for each block, so that pages already seen leave this process's memory.
                offsets = np.memmap(self.local_path, "<i8", "r", self._offsets_at, (self.sequences,))
                ends[:inner] = offsets[borders[:inner]] // self.dtype.itemsize
            yield ends
        if previous != self.sequences:
            raise self._damaged("its last document does not end at the last sequence")

    def _check_sequences(self) -> None:
        position = 0
        for start in range(0, self.sequences, BLOCK):
            count = min(BLOCK, self.sequences - start)
            sizes = self._read("<i4", _HEADER.size, start, count).astype(np.int64) * self.dtype.itemsize
            ends = position + np.cumsum(sizes)
            wrong = (sizes < 0) | (self._read("<i8", self._offsets_at, start, count) != ends - sizes)
            if wrong.any():
                raise self._damaged(f"sequence {start + int(wrong.argmax()):,} has a wrong length or offset")
            position = int(ends[-1])

    def _read(self, dtype: str, array_at: int, start: int, count: int) -> np.ndarray:
        report_progress()
        return np.fromfile(self.local_path, dtype, count, offset=array_at + start * np.dtype(dtype).itemsize)

    def _damaged(self, reason: str) -> DataError:
        return DataError(f"{self.path} is damaged: {reason}. Copy or prepare the corpus again.")


def write_index(
    file: BinaryIO, dtype: np.dtype, document_lengths: Callable[[], Iterable[np.ndarray]]
) -> None:
    """Write an index. Each call of `document_lengths` must yield all the lengths again, in blocks."""
    file.seek(_HEADER.size)
    for block in document_lengths():
        file.write(_sequences(block)[0].astype("<i4").tobytes())
    position = 0
    for block in document_lengths():
        sizes = _sequences(block)[0] * dtype.itemsize
        file.write((position + np.cumsum(sizes) - sizes).astype("<i8").tobytes())
        position += int(sizes.sum())
    file.write(bytes(8))
    sequences = documents = 0
    for block in document_lengths():
        counts = _sequences(block)[1]
        file.write((sequences + np.cumsum(counts)).astype("<i8").tobytes())
        sequences += int(counts.sum())
        documents += len(block)
    code = next(code for code, known in DTYPES.items() if known == dtype)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, 1, code, sequences, documents + 1))


def _sequences(document_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sequence lengths, and each document's number of sequences: 1, unless its length overflows int32."""
    lengths = document_lengths.astype(np.int64)
    counts = np.maximum(1, -(-lengths // _MAX_SEQUENCE))
    sequences = np.full(counts.sum(), _MAX_SEQUENCE, np.int64)
    sequences[np.cumsum(counts) - 1] = lengths - (counts - 1) * _MAX_SEQUENCE
    return sequences, counts
