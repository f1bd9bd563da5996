"""The tokens of one or more files, local or remote, as one array that is read only where it is indexed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from data_utils.indexed.mapping import map_array
from data_utils.remote import BLOCK_BYTES, AnyPath, RemotePath, read_blocks
from data_utils.sampling.gather import gather_rows


class TokenSpan(NamedTuple):
    """A file's tokens: how many bytes come before them, which is a multiple of their width, and their number."""

    path: AnyPath
    offset: int
    tokens: int


class TokenArray:
    """Acts as a flat, read-only array. An integer, a slice or an array of integers indexes it."""

    ndim = 1

    def __init__(self, spans: Sequence[TokenSpan], dtype: np.dtype) -> None:
        self.dtype = dtype
        self.is_remote = any(isinstance(span.path, RemotePath) for span in spans)
        self.file_starts = np.cumsum([0, *(span.tokens for span in spans)])
        self.size = int(self.file_starts[-1])
        self.shape, self.nbytes = (self.size,), self.size * dtype.itemsize
        self._paths = [span.path for span in spans]
        self._mapped = {
            number: map_array(path, dtype)
            for number, path in enumerate(self._paths)
            if isinstance(path, Path)
        }
        # What takes a position in this array to the position in its file, header included.
        self._shifts = np.array([span.offset // dtype.itemsize for span in spans]) - self.file_starts[:-1]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, key: Any) -> Any:
        places = np.arange(*key.indices(self.size)) if isinstance(key, slice) else np.asarray(key)
        if places.dtype.kind not in "iu":
            raise IndexError("Tokens are indexed by an integer, a slice or an array of integers")
        places = places.astype(np.int64, copy=False)
        if not places.size:
            return np.empty(places.shape, self.dtype)
        if places.min() < -self.size or places.max() >= self.size:
            raise IndexError(f"An index is out of bounds for {self.size:,} tokens")
        return self._take(places.ravel() % self.size).reshape(places.shape)[()]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _take(self, places: np.ndarray) -> np.ndarray:
        files = np.searchsorted(self.file_starts, places, side="right") - 1
        blocks, offsets = np.divmod(places + self._shifts[files], BLOCK_BYTES // self.dtype.itemsize)
        # Samples are long runs of places in one block, so the loops below are over few items.
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1) | np.diff(files, prepend=-1))
        run_blocks = list(zip(files[firsts].tolist(), blocks[firsts].tolist(), strict=True))
        remote = {
            (file, block): (path, block)
            for file, block in sorted(set(run_blocks))
            if isinstance(path := self._paths[file], RemotePath)
        }
        fetched = dict(zip(remote, read_blocks(list(remote.values())), strict=True))
        tokens = np.empty(len(places), self.dtype)
        for (file, block), start, stop in zip(run_blocks, firsts, [*firsts[1:], len(places)], strict=True):
            if file in self._mapped:
                in_file = places[None, start:stop] + self._shifts[file]
                tokens[start:stop] = gather_rows(self._mapped[file], in_file, self.nbytes)[0]
            else:
                tokens[start:stop] = np.frombuffer(fetched[file, block], self.dtype)[offsets[start:stop]]
        return tokens
