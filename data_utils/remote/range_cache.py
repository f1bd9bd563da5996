"""A cache of fixed-size blocks in one file, which any number of processes share without a lock.

The file is a set-associative cache. A block's key picks a set of `_WAYS` slots, and a new block takes an empty slot
of that set or else a random one. So the file cannot outgrow its size, and nothing is ever deleted.

    header page
    each set: a page of tags (the key and the checksum of each slot), then the slots

The checksum covers the key and the data, and is verified on every read. A write that was cut off by a kill, or that
raced with another, is therefore only a miss.
"""

import hashlib
import logging
import os
import weakref
from pathlib import Path

from data_utils.errors import DataError

_log = logging.getLogger(__name__)

# A shuffled sample of 4,096 tokens is 8 or 16 KiB. Larger blocks would mostly fetch its unused neighbours.
BLOCK_BYTES = 2**14

_MAGIC = b"megalm range cache 1\n"
_WAYS, _PAGE_BYTES, _DIGEST_BYTES = 16, 4096, 16
_TAG_BYTES = 2 * _DIGEST_BYTES
_SET_BYTES = _PAGE_BYTES + _WAYS * BLOCK_BYTES


class RangeCache:
    """The cache in the file `path`, which takes up at most `size` bytes, or one set if that is more."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._sets = max(1, (size - _PAGE_BYTES) // _SET_BYTES)
        self._has_warned = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            weakref.finalize(self, os.close, self._file)
            header = os.pread(self._file, len(_MAGIC), 0)
            if not header:
                os.pwrite(self._file, _MAGIC, 0)
            elif header != _MAGIC:
                raise DataError(
                    f"megalm needs {path} for its cache, and did not write that file. Move it away."
                )
            if os.fstat(self._file).st_size > (limit := _PAGE_BYTES + self._sets * _SET_BYTES):
                os.ftruncate(self._file, limit)
        except OSError as error:
            raise DataError(
                f"{path} cannot be used: {error.strerror}. Set $MEGALM_CACHE to a folder that can be written."
            ) from None

    def get(self, name: str, size: int) -> bytes | None:
        """Return the `size` bytes that were stored under `name`, or None."""
        key, set_at, tags = self._find_set(name)
        for way, tag in enumerate(tags):
            if tag.startswith(key):
                data = os.pread(self._file, size, set_at + _PAGE_BYTES + way * BLOCK_BYTES)
                if tag == key + _digest(key + data):
                    return data
        return None

    def put(self, name: str, data: bytes) -> None:
        key, set_at, tags = self._find_set(name)
        own = [way for way, tag in enumerate(tags) if tag.startswith(key)]
        choices = own or [way for way, tag in enumerate(tags) if not any(tag)] or range(_WAYS)
        way = choices[
            os.urandom(1)[0] % len(choices)
        ]  # Ranks that were seeded alike must not all pick one slot.
        try:
            os.pwrite(self._file, data, set_at + _PAGE_BYTES + way * BLOCK_BYTES)
            os.pwrite(self._file, key + _digest(key + data), set_at + way * _TAG_BYTES)
        except OSError as error:
            if not self._has_warned:
                _log.warning(
                    "%s cannot be written (%s), so reads are not cached.", self._path, error.strerror
                )
            self._has_warned = True

    def _find_set(self, name: str) -> tuple[bytes, int, list[bytes]]:
        """Return the key for a name, the offset of its set in the file, and the tags of that set."""
        key = _digest(name.encode())
        set_at = _PAGE_BYTES + int.from_bytes(key, "little") % self._sets * _SET_BYTES
        page = os.pread(self._file, _WAYS * _TAG_BYTES, set_at)
        return key, set_at, [page[way * _TAG_BYTES : (way + 1) * _TAG_BYTES] for way in range(_WAYS)]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]
