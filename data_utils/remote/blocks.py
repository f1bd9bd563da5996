"""Reading scattered blocks of remote objects through the range cache."""

import functools
from collections.abc import Sequence
from pathlib import Path

from data_utils.remote.paths import RemotePath
from data_utils.remote.range_cache import BLOCK_BYTES, RangeCache
from data_utils.remote.requests import send_all

_BLOCKS_IN_REQUEST = 256


@functools.lru_cache(maxsize=4)  # The sources of a blend share one file descriptor.
def _range_cache(folder: Path, size: int) -> RangeCache:
    return RangeCache(folder / "ranges" / "blocks", size)


def read_blocks(blocks: Sequence[tuple[RemotePath, int]]) -> list[bytes]:
    """Return each (object, block number). An object's last block may be short.

    The blocks that are not cached are fetched concurrently, with one request for each run of neighbours.
    """
    if not blocks:
        return []
    session = blocks[0][0].session
    cache = _range_cache(session.cache, int(session.range_cache_gib * 2**30))
    names = [f"{path.identity}/{number}" for path, number in blocks]
    found = [b""] * len(blocks)
    runs: list[list[int]] = []  # The positions in `blocks` that each request fills.
    for position, (path, number) in enumerate(blocks):
        size = min(BLOCK_BYTES, path.stat().st_size - number * BLOCK_BYTES)
        if (data := cache.get(names[position], size)) is not None:
            found[position] = data
        elif runs and blocks[runs[-1][-1]] == (path, number - 1) and len(runs[-1]) < _BLOCKS_IN_REQUEST:
            runs[-1].append(position)
        else:
            runs.append([position])
    requests = []
    for run in runs:
        path, first = blocks[run[0]]
        requests.append(path.request(first * BLOCK_BYTES, (first + len(run)) * BLOCK_BYTES))
    for run, fetched in zip(runs, send_all(requests, session.timeout), strict=True):
        for count, position in enumerate(run):
            found[position] = fetched[count * BLOCK_BYTES : (count + 1) * BLOCK_BYTES]
            cache.put(names[position], found[position])
    return found
