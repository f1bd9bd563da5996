"""Which examples make up each batch. It needs only their lengths, so every rank can work it out."""

import math
import threading
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from data_utils.sampling import Schedule, permute, shuffle_key, whole_weights
from data_utils.seq2seq._layouts import RESERVED
from data_utils.seq2seq._lines import Lines

_POOL = 20_000
_BATCHES_IN_POOL = 32  # At least, since a pool ends with a short batch.
_MEASURED = 1000


@dataclass(frozen=True)
class Batching:
    """A batch has `examples`, or else as many as keep their number times the longest side within `tokens`.

    order: "shuffled", "sorted" by length within a pool, or "bucketed" at the lengths of `buckets`.
    """

    examples: int | None = None
    tokens: int | None = None
    order: str = "shuffled"
    buckets: Sequence[int] = (20, 40, 60, 80, 100)

    def cut(self, lengths: np.ndarray) -> list[np.ndarray]:
        """The places of each batch's examples, from their lengths [examples, sides]."""
        longest = lengths.max(1) + RESERVED
        groups = [np.arange(len(lengths))]
        if self.order == "sorted":  # Back and forth, so that neighbours are alike on both sides.
            groups = [np.lexsort(((lengths[:, 0] - lengths[:, -1]) * (-1) ** longest, longest))]
        elif self.order == "bucketed":
            bucket = np.searchsorted(sorted(self.buckets), lengths.mean(1), side="right")
            groups = [np.flatnonzero(bucket == number) for number in np.unique(bucket)]
        return [
            batch for group in groups for batch in np.split(group, self._borders(longest[group].tolist()))
        ]

    def _borders(self, lengths: Sequence[int]) -> Sequence[int]:
        if self.examples:
            return range(self.examples, len(lengths), self.examples)
        borders, start, longest = [], 0, 0
        for place, length in enumerate(lengths):
            longest = max(longest, length)
            if (place + 1 - start) * longest > (self.tokens or 0) and place > start:
                borders.append(start := place)
                longest = length
        return borders


class PlannedBatch(NamedTuple):
    """For each example, the number of its corpus and its number there. `longest` counts the tags too."""

    corpora: np.ndarray
    numbers: np.ndarray
    longest: int


class BatchPlan:
    """An endless sequence of batches. A corpus's share goes by its size to the power 1 / `temperature`.

    Examples are drawn in pools, and each pool is cut into batches. `starts` says how many examples of each
    corpus were used before. `bookmark` is what `bookmark_at` gave: with it, finding a batch takes no time.
    """

    def __init__(
        self,
        corpora: Sequence[Lines],
        batching: Batching,
        *,
        seed: int,
        temperature: float = 1.0,
        starts: Sequence[int] | None = None,
        bookmark: Sequence[int] = (0, 0),
    ) -> None:
        self.corpora, self._batching, self._seed = corpora, batching, seed
        self.starts = list(starts or [0] * len(corpora))
        sizes = [len(corpus) for corpus in corpora]
        weights = [float(f"{(size / max(sizes)) ** (1 / temperature):.9g}") for size in sizes]
        self.shares = [weight / sum(weights) for weight in weights]
        self._schedule = Schedule(whole_weights(sizes if temperature == 1 else weights, "corpus"))
        self._pool_size = self._choose_pool_size(sum(sizes))
        self._pool = lru_cache(2)(self._make_pool)
        self._lock = threading.Lock()
        self._first_pool, self._first_batches = bookmark[0], [bookmark[1]]

    def _choose_pool_size(self, total: int) -> int:
        """No larger than the data, or sorting would bring an example's copies from several epochs together."""
        examples = self._batching.examples
        shortest = min(c.lengths(np.arange(min(len(c), _MEASURED))).mean() for c in self.corpora) + RESERVED
        typical = examples or math.ceil((self._batching.tokens or 0) / shortest)
        size = min(total, max(_POOL, _BATCHES_IN_POOL * typical))
        return max(1, size // examples) * examples if examples else size

    def _make_pool(self, pool: int) -> tuple[list[PlannedBatch], np.ndarray]:
        firsts, stops = (self._used_before(number) for number in (pool, pool + 1))
        numbers = [self._shuffled(*own) for own in zip(self.corpora, firsts, stops, strict=True)]
        lengths = np.concatenate([c.lengths(own) for c, own in zip(self.corpora, numbers, strict=True)])
        corpora, joined = (
            np.repeat(range(len(numbers)), [len(own) for own in numbers]),
            np.concatenate(numbers),
        )
        mixed = permute(np.arange(len(joined)), len(joined), shuffle_key("pool", self._seed, pool))
        cuts = [mixed[places] for places in self._batching.cut(lengths[mixed])]
        order = permute(np.arange(len(cuts)), len(cuts), shuffle_key("batches", self._seed, pool))
        chosen = cuts if self._batching.order == "shuffled" else [cuts[number] for number in order]
        return [
            PlannedBatch(corpora[at], joined[at], int(lengths[at].max()) + RESERVED) for at in chosen
        ], lengths

    def _used_before(self, pool: int) -> list[int]:
        drawn = self._schedule.drawn(pool * self._pool_size)
        return [start + count for start, count in zip(self.starts, drawn, strict=True)]

    def _shuffled(self, corpus: Lines, first: int, stop: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(first, stop), len(corpus))
        distinct, which = np.unique(epochs, return_inverse=True)
        keys = np.array([shuffle_key(self._seed, corpus.fingerprint, e) for e in distinct], np.uint64)
        return permute(places, len(corpus), keys[which])

    def bookmark_at(self, batch: int) -> tuple[int, int]:
        """The pool that holds a batch, and the number of that pool's first."""
        with self._lock:
            firsts = self._first_batches
            if batch < firsts[0]:
                self._first_pool, firsts[:] = 0, [0]
            while firsts[-1] <= batch:
                firsts.append(firsts[-1] + len(self._pool(self._first_pool + len(firsts) - 1)[0]))
            place = bisect_right(firsts, batch) - 1
            return self._first_pool + place, firsts[place]

    def __getitem__(self, batch: int) -> PlannedBatch:
        pool, first = self.bookmark_at(batch)
        return self._pool(pool)[0][batch - first]

    def used(self, batches: int) -> list[int]:
        """The examples of each corpus in the pools that so many batches have begun, `starts` included."""
        pool, first = self.bookmark_at(batches)
        return self._used_before(pool + (batches > first))

    def typical(self) -> tuple[float, float]:
        """The examples in a batch, and the labels in an example, as means over the first pool."""
        batches, lengths = self._pool(0)
        return len(lengths) / len(batches), float(lengths[:, -1].mean()) + 1
