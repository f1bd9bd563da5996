"""Assigning documents to the parts of a split, such as training and validation."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from data_utils.sampling.permutation import mix, permute, shuffle_key

_CHUNK = 1 << 16  # Documents at a time, which keeps temporary arrays small.
_LONGEST_PERIOD = 1 << 31  # The product of two numbers up to this fits in 64 bits.


class Assignment(NamedTuple):
    """The number of each item's part, and the (document, part) pairs that were moved to fill an empty part."""

    parts: np.ndarray
    borrowed: list[tuple[int, int]]


def shuffled_assignment(size: int, cuts: Sequence[tuple[int, int]], seed: int) -> Assignment:
    """Shuffle all documents, and give each part its range of the result. Any change of `size` reassigns them all."""
    # The largest part takes what is left, so most of the shuffle is never computed.
    largest = int(np.argmax([stop - start for start, stop in cuts]))
    parts = np.full(size, largest, np.min_scalar_type(len(cuts)))
    for part, (start, stop) in enumerate(cuts):
        if part != largest:
            for chunk in _chunks(start, stop):
                parts[permute(chunk, size, shuffle_key("split", seed))] = part
    return Assignment(parts, [])


def stable_assignment(
    files: Sequence[tuple[str, int]],
    shares: Sequence[int],
    seed: int = 0,
    documents: np.ndarray | None = None,
) -> Assignment:
    """Assign by the file's name and the document's index in it, so that a document keeps its part.

    With the integer `shares` 19 and 1, each run of 20 documents in a file has one of the second part, at a
    pseudo-random place. A part that gets nothing borrows the first document of the largest part.

    Args:
        files: the name of each file and its number of documents, in the corpus's order.
        documents: for items that are not one to a document, the document of each, in ascending order.
    """
    file_starts = np.cumsum([0, *(count for _, count in files)])
    file_keys = np.array([shuffle_key("split", seed, name) for name, _ in files], np.uint64)
    size = int(file_starts[-1]) if documents is None else len(documents)
    parts = np.empty(size, np.min_scalar_type(len(shares)))
    counts = np.zeros(len(shares), np.int64)
    for items in _chunks(0, size):
        numbers = items if documents is None else documents[items]
        file = np.searchsorted(file_starts, numbers, side="right") - 1
        parts[items] = assigned = _stable_parts(file_keys[file], numbers - file_starts[file], shares)
        counts += np.bincount(assigned, minlength=len(shares))

    borrowed = []
    for part, share in enumerate(shares):
        if share and not counts[part]:
            lender = int(counts.argmax())
            first = int((parts == lender).argmax())
            document = first if documents is None else int(documents[first])
            stop = first + 1 if documents is None else int(np.searchsorted(documents, document, side="right"))
            parts[first:stop] = part
            counts[lender] -= stop - first
            counts[part] += stop - first
            borrowed.append((document, part))
    return Assignment(parts, borrowed)


def _stable_parts(file_keys: np.ndarray, indices: np.ndarray, shares: Sequence[int]) -> np.ndarray:
    """The part of each document, from the key of its file and its index there."""
    period = min(sum(shares), _LONGEST_PERIOD)
    borders = [total * period // sum(shares) for total in accumulate(shares, initial=0)]

    # Each period of a file is rotated by a random amount of its own. Otherwise a file whose records alternate
    # between two kinds could have only one kind held out.
    periods, slots = np.divmod(indices, period)
    rotations = mix(file_keys + mix(periods.astype(np.uint64))) % np.uint64(period)
    slots = (slots + rotations.astype(np.int64)) % period

    # Each part in turn takes evenly spaced slots among those left, so a short file gets its shares too.
    parts = np.empty(len(indices), np.int64)
    pending = np.arange(len(indices))
    for part, (start, stop) in enumerate(pairwise(borders)):
        if start == stop:
            continue
        share, slots_left = stop - start, period - start
        taken_before = slots * share // slots_left
        taken = (slots + 1) * share // slots_left > taken_before
        parts[pending[taken]] = part
        pending, slots = pending[~taken], (slots - taken_before)[~taken]
    return parts


def _chunks(start: int, stop: int) -> Iterator[np.ndarray]:
    for first in range(start, stop, _CHUNK):
        yield np.arange(first, min(first + _CHUNK, stop))
