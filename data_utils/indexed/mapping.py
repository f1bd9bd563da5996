"""Memory-mapping a file without keeping a file descriptor open.

Python's `mmap`, and so `np.memmap`, holds a descriptor for as long as the mapping lives (until Python 3.13's
`trackfd=False`). A blend of a thousand corpora would then pass the usual limit of 1,024 open files.
"""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from data_utils.errors import DataError

_MAP_FIXED = 0x10  # The same on Linux and macOS. Python's mmap module does not export it.

_libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
)


def map_file(path: Path) -> mmap.mmap:
    """A read-only mapping of a file that is not empty."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            # An anonymous mapping has no descriptor. The file is mapped over its address range, so the object
            # reads the file, and unmaps it when it is collected.
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
            address = np.frombuffer(mapping, np.uint8).ctypes.data
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if _libc_mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise DataError(f"{path} cannot be mapped into memory: {error.strerror}.") from None
    return mapping


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """A whole file as a flat, read-only array."""
    size = path.stat().st_size
    if size == 0:  # An empty file cannot be mapped.
        return np.frombuffer(b"", dtype)
    mapping = map_file(path)
    return np.ndarray(len(mapping) // np.dtype(dtype).itemsize, dtype, buffer=mapping)
