"""Exactly which examples of a corpus have been read."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Progress:
    """The read position in a corpus. Positions count through its shuffled epochs, one after another.

    Batches take the positions of a pool out of order. So a run that stops within a pool has read every position
    before `start`, and scattered ones after it.

    Attributes:
        order: the key of the epochs' shuffles, beside the seed.
        start: the first position that has not been read.
        ahead: the later positions that have been read, in ascending order.
    """

    order: str
    start: int = 0
    ahead: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def count(self) -> int:
        """The number of positions that have been read."""
        return self.start + len(self.ahead)

    def unread(self, ranks: np.ndarray) -> np.ndarray:
        """Map each n in `ranks` to the n-th unread position, counting from 0."""
        unread_before_each = self.ahead - self.start - np.arange(len(self.ahead))
        return self.start + ranks + np.searchsorted(unread_before_each, ranks, side="right")

    def unread_until_epoch_ends(self, size: int) -> list[int]:
        """For a corpus of `size` examples, the unread positions up to the end of each epoch that it is in.

        That is the epoch of `start` and, after a pool that reached into later epochs, the last of those.
        """
        ends = [(int(position) // size + 1) * size for position in (self.start, *self.ahead[-1:])]
        return [end - self.start - int(np.searchsorted(self.ahead, end)) for end in ends]

    def after(self, count: int, positions: np.ndarray) -> "Progress":
        """The progress once the first `count` unread positions have been read, and `positions` too."""
        start = int(self.unread(np.array(count)))
        ahead = np.union1d(self.ahead[self.ahead > start], positions)
        adjoining = int((ahead == start + np.arange(len(ahead))).sum())
        return Progress(self.order, start + adjoining, ahead[adjoining:])

    def earliest_first(self, examples_at: Callable[[np.ndarray], np.ndarray]) -> "Progress":
        """Return the same progress, with each read attributed to the earliest epoch that still lacks its example.

        A pool that spans two epochs can give an example of the second before it gives the same one of the first.
        `examples_at` gives the examples at an array of positions.
        """
        positions = np.arange(self.start, self.ahead.max(initial=self.start) + 1)
        examples = examples_at(positions)
        by_example = np.argsort(examples, kind="stable")
        distinct, firsts, which = np.unique(examples[by_example], return_index=True, return_inverse=True)
        read_examples = examples[self.ahead - self.start]
        times_read = np.bincount(distinct.searchsorted(read_examples), minlength=len(distinct))
        earlier_copies = np.arange(len(positions)) - firsts[which]
        read = positions[by_example][earlier_copies < times_read[which]]
        return Progress(self.order, self.start).after(0, read)

    def to_json(self) -> dict[str, Any]:
        """`ahead` becomes a bit for each position from `start`, which is a few kilobytes for a pool."""
        was_read = np.bincount(self.ahead - self.start).astype(bool)
        bitmap = base64.b64encode(np.packbits(was_read).tobytes()).decode()
        return {"order": self.order, "start": self.start, "ahead": bitmap}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        was_read = np.unpackbits(np.frombuffer(base64.b64decode(stored["ahead"]), np.uint8))
        return cls(stored["order"], stored["start"], stored["start"] + np.flatnonzero(was_read))
