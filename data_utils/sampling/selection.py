"""Subsets of a corpus's documents, and running totals over them, in about one bit a document each.

Every rank holds its own copy of these, so nothing here keeps an integer for each document.
"""

from collections.abc import Callable, Iterator

import numpy as np

# Documents are grouped in blocks of this many. A lookup recomputes the blocks that it lands in.
_BLOCK = 64
# A pass over all documents takes this many blocks at a time, which keeps its temporary arrays small.
_BLOCKS_IN_CHUNK = 1024


class Selection:
    """The numbers in `within`, or only those of them whose entry in the boolean array `chosen` is true."""

    def __init__(self, within: range, chosen: np.ndarray | None = None) -> None:
        self._within = within
        self.num_blocks = -(-len(within) // _BLOCK)
        self._bits = None
        if chosen is not None:
            bits = np.packbits(chosen)
            padding = self.num_blocks * _BLOCK // 8 - len(bits)
            self._bits = np.pad(bits, (0, padding)).reshape(self.num_blocks, _BLOCK // 8)

    def in_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """The selected numbers of the given blocks, in order."""
        numbers = (self._within.start + blocks[:, None] * _BLOCK + np.arange(_BLOCK)).ravel()
        if self._bits is None:
            return numbers[numbers < self._within.stop]
        return numbers[np.unpackbits(self._bits[blocks]).view(bool)]

    def block_of(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers - self._within.start) // _BLOCK

    def chunks(self) -> Iterator[np.ndarray]:
        """All selected numbers, in order, as arrays that are small and not empty."""
        for first in range(0, self.num_blocks, _BLOCKS_IN_CHUNK):
            numbers = self.in_blocks(np.arange(first, min(first + _BLOCKS_IN_CHUNK, self.num_blocks)))
            if len(numbers):
                yield numbers


class RunningTotal:
    """Lays the selected documents end to end, and finds the document at any position.

    `sizes` gives the size of each of an array of documents, in any unit, such as tokens or windows. Only the
    total before each block is stored.
    """

    def __init__(self, selection: Selection, sizes: Callable[[np.ndarray], np.ndarray]) -> None:
        self._selection, self._sizes = selection, sizes
        totals = np.zeros(selection.num_blocks + 1, np.int64)
        for documents in selection.chunks():
            blocks = selection.block_of(documents)
            firsts = _starts_of_runs(blocks)
            totals[blocks[firsts] + 1] = np.add.reduceat(sizes(documents), firsts)
        self._block_starts = np.cumsum(totals, out=totals)
        self.total = int(self._block_starts[-1])

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The document at each position, and the position's offset in it. Both have the shape of `positions`."""
        landed = np.searchsorted(self._block_starts, positions.ravel(), side="right") - 1
        blocks = np.unique(landed[_starts_of_runs(landed)])
        documents = self._selection.in_blocks(blocks)
        sizes = self._sizes(documents)

        # Sum the sizes across these blocks, and then move each block to where it really starts.
        starts = np.cumsum(sizes) - sizes
        firsts = _starts_of_runs(self._selection.block_of(documents))
        shifts = self._block_starts[blocks] - starts[firsts]
        starts += np.repeat(shifts, np.diff(firsts, append=len(documents)))

        found = np.searchsorted(starts, positions, side="right") - 1
        return documents[found], positions - starts[found]


def _starts_of_runs(values: np.ndarray) -> np.ndarray:
    """The indices at which a run of equal values begins. No value may be negative."""
    return np.flatnonzero(np.diff(values, prepend=-1))
