"""The token offset at which each document starts, looked up in the memory-mapped index."""

import mmap
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from data_utils.indexed.index import BLOCK, Index
from data_utils.indexed.mapping import map_file

_STRIDE = 256  # One start in this many is kept in memory, to narrow down a search.
_SMALL_BYTES = 2**26  # The pages of an index up to this size may as well stay resident.


class DocumentStarts(NDArrayOperatorsMixin):
    """Acts as a read-only int64 array of each document's start offset, followed by the number of tokens.

    The index holds byte offsets of sequences, unaligned, so it cannot be viewed as that array. Indexing and
    `np.searchsorted` read only the entries that they need. Any other use builds the whole array first.
    """

    dtype = np.dtype(np.int64)
    ndim = 1

    def __init__(self, index: Index, length_blocks: Iterable[np.ndarray]) -> None:
        """`length_blocks` gives the lengths of all documents, in order."""
        self.size = index.documents + 1
        self.shape = (self.size,)
        self._index = index
        self._mapping = map_file(index.local_path)
        self._byte_offsets, self._first_sequences = index.arrays(self._mapping)
        self._landmarks = _every_nth_start(length_blocks)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._range(range(*key.indices(self.size)))
        documents = np.asarray(key)
        if documents.dtype.kind not in "iu":
            return np.asarray(self)[key]
        documents = documents.astype(np.int64, copy=False)
        lowest, highest = documents.min(initial=0), documents.max(initial=0)
        if lowest < -self.size or highest >= self.size:
            raise IndexError(f"An index is out of bounds for {self.size:,} document starts")
        if lowest < 0:
            documents = documents % self.size
        return self._look_up(documents.ravel()).reshape(documents.shape)[()]

    def searchsorted(self, v: ArrayLike, side: Literal["left", "right"] = "left", sorter: None = None) -> Any:
        """As `ndarray.searchsorted`. `np.searchsorted` calls this method."""
        offsets = np.asarray(v)
        # Each answer lies in the stride that begins at the last landmark before the offset.
        strides = np.maximum(np.searchsorted(self._landmarks, offsets, side) - 1, 0)
        is_needed = np.zeros(len(self._landmarks), bool)
        is_needed[strides] = True
        documents = (np.flatnonzero(is_needed)[:, None] * _STRIDE + np.arange(_STRIDE)).ravel()
        starts = self._look_up(documents[documents < self.size])
        skipped_strides = np.cumsum(~is_needed)[strides]
        return np.searchsorted(starts, offsets, side) + skipped_strides * _STRIDE

    def _range(self, documents: range) -> np.ndarray:
        starts = np.empty(len(documents), np.int64)
        for first in range(0, len(documents), BLOCK):
            block = documents[first : first + BLOCK]
            starts[first : first + BLOCK] = self._look_up(np.arange(block.start, block.stop, block.step))
        return starts

    def _look_up(self, documents: np.ndarray) -> np.ndarray:
        if not self._index.sequences:
            return np.zeros(len(documents), np.int64)
        sequences = documents if self._first_sequences is None else _take(self._first_sequences, documents)
        starts = _take(self._byte_offsets, sequences) // self._index.dtype.itemsize
        # The index has no offset for the end of the last sequence.
        starts[sequences == self._index.sequences] = self._index.tokens
        if len(self._mapping) > _SMALL_BYTES:
            # The pages stay in the page cache, which all ranks share, and no longer count as this process's.
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return starts

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(output, DocumentStarts) for output in options.get("out", ())):
            raise ValueError("The document starts are read-only")
        arrays = [np.asarray(value) if isinstance(value, DocumentStarts) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __iter__(self) -> Iterator[np.int64]:
        for first in range(0, self.size, BLOCK):
            yield from self[first : first + BLOCK]

    def __getattr__(self, name: str) -> Any:
        """The other methods of an array, such as `tolist`."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)


def _take(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Index an unaligned int64 array. An index beyond its end gives the last entry.

    They are taken as raw bytes, because `take` would first make an aligned copy of the whole array.
    """
    return array.view("V8").take(indices, mode="clip").view("<i8")


def _every_nth_start(length_blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The starts of documents 0, `_STRIDE`, 2 * `_STRIDE` and so on."""
    landmarks = [np.zeros(1, np.int64)]
    documents = position = 0
    for lengths in length_blocks:
        next_starts = position + np.cumsum(lengths)  # Those of documents + 1, documents + 2, ...
        landmarks.append(next_starts[-(documents + 1) % _STRIDE :: _STRIDE].copy())
        documents, position = documents + len(lengths), int(next_starts[-1])
    return np.concatenate(landmarks)
