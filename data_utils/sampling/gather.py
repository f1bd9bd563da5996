"""Reading scattered rows of a memory-mapped array without its pages piling up in the process.

Linux maps up to 2 MiB of the file around each place that is touched, and counts them as resident. One
batch of shuffled windows would add a gigabyte, and schedulers that watch resident memory kill for that.
"""

import mmap

import numpy as np

_REACH = 2**21
# A file up to this size may as well stay mapped.
_SMALL_BYTES = 2**26


def gather_rows(array: np.ndarray, places: np.ndarray, total_bytes: int = 0) -> np.ndarray:
    """Return `array[places]` as int64, where `places` has the shape [rows, n].

    If the array is one of a corpus's many files, `total_bytes` is the size of them all.
    """
    mapping = _read_only_mapping(array) if max(array.nbytes, total_bytes) > _SMALL_BYTES else None
    if mapping is None:
        return np.asarray(array[places], np.int64)
    offset = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    rows = np.empty(places.shape, np.int64)
    for row, wanted in zip(rows, places, strict=True):
        row[:] = array[wanted]
        first, last = (offset + int(end) * array.itemsize for end in (wanted.min(), wanted.max()))
        start = max(0, (first - _REACH) // mmap.PAGESIZE * mmap.PAGESIZE)
        # The pages stay in the page cache, which all ranks of a machine share.
        mapping.madvise(mmap.MADV_DONTNEED, start, last + _REACH - start)
    return rows


def _read_only_mapping(array: np.ndarray) -> mmap.mmap | None:
    """Return the mmap behind `array` if it is read-only. Dropping writable pages could lose changes."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and memoryview(owner).readonly:
        return owner if array.flags.c_contiguous else None
    return None
