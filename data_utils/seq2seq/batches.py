"""Choosing the examples of each batch. This needs only their lengths, so every rank can compute it."""

import math
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from data_utils.sampling import Schedule, integer_weights, permute, shuffle_key
from data_utils.seq2seq.layouts import RESERVED
from data_utils.seq2seq.lines import Lines
from data_utils.seq2seq.progress import Progress

_POOL = 20_000
_BATCHES_IN_POOL = 32  # At least, since a pool ends with a short batch.
_MEASURED = 1000


@dataclass(frozen=True)
class Batching:
    """A batch size: a number of `examples`, or else a budget of `tokens` for examples times the longest side.

    order: "shuffled", "sorted" by length within a pool, or "bucketed" at the lengths of `buckets`.
    """

    examples: int | None = None
    tokens: int | None = None
    order: str = "shuffled"
    buckets: Sequence[int] = (20, 40, 60, 80, 100)

    def cut(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Group examples into batches of indices, given their lengths [examples, sides]."""
        longest = lengths.max(1) + RESERVED
        groups = [np.arange(len(lengths))]
        if self.order == "sorted":  # Ties alternate in direction, so neighbours are alike on both sides.
            groups = [np.lexsort(((lengths[:, 0] - lengths[:, -1]) * (-1) ** longest, longest))]
        elif self.order == "bucketed":
            bucket = np.searchsorted(sorted(self.buckets), lengths.mean(1), side="right")
            groups = [np.flatnonzero(bucket == number) for number in np.unique(bucket)]
        batches = []
        for group in groups:
            batches += np.split(group, self._borders(longest[group].tolist()))
        return batches

    def _borders(self, lengths: Sequence[int]) -> Sequence[int]:
        if self.examples:
            return range(self.examples, len(lengths), self.examples)
        borders, start, longest = [], 0, 0
        for place, length in enumerate(lengths):
            longest = max(longest, length)
            if (place + 1 - start) * longest > (self.tokens or 0) and place > start:
                borders.append(place)
                start, longest = place, length
        return borders


class PlannedBatch(NamedTuple):
    """For each example, the number of its corpus and its number there. `longest` counts the tags too."""

    corpora: np.ndarray
    numbers: np.ndarray
    longest: int


class Bookmark(NamedTuple):
    """A pool's number, and the counts of batches and of target subwords in all earlier pools."""

    pool: int = 0
    batches: int = 0
    subwords: int = 0


class _Pool(NamedTuple):
    """A pool's batches, with the reading positions and the number of target subwords of each."""

    batches: list[PlannedBatch]
    positions: list[np.ndarray]
    subwords: list[int]


class BatchPlan:
    """An endless sequence of batches. Corpora are sampled in proportion to size ** (1 / `temperature`).

    Examples are drawn in pools, and each pool is cut into batches.

    Args:
        progress: what was read of each corpus before. The plan draws only the rest.
        finish_epochs: end a pool where the present epoch of a corpus ends, so that its unread examples all come
            before any example comes again.
        epochs: the passes over the corpora after which the run ends. A pool ends there too, or the run would stop
            in the middle of one that mixes two epochs, with some examples unread and others read twice.
        bookmark: what `bookmark_at` gave. With it, finding a batch takes no time.
    """

    def __init__(
        self,
        corpora: Sequence[Lines],
        batching: Batching,
        *,
        seed: int,
        temperature: float = 1.0,
        progress: Sequence[Progress] | None = None,
        finish_epochs: bool = False,
        epochs: float | None = None,
        bookmark: Sequence[int] = Bookmark(),
    ) -> None:
        self.corpora, self._batching, self._seed = corpora, batching, seed
        self.progress = list(progress or [Progress(corpus.fingerprint) for corpus in corpora])
        sizes = [len(corpus) for corpus in corpora]
        weights = [float(f"{(size / max(sizes)) ** (1 / temperature):.9g}") for size in sizes]
        self.shares = [weight / sum(weights) for weight in weights]
        self._schedule = Schedule(integer_weights(sizes if temperature == 1 else weights, "corpus"))
        self._pool_size = self._choose_pool_size(sum(sizes))

        # A pool begins at each of these counts of examples, and then after every `_pool_size` more.
        borders = {0, *self._epoch_ends()} if finish_epochs else {0}
        if epochs is not None:
            borders.add(max(0, round(epochs * sum(sizes)) - sum(read.count for read in self.progress)))
        self._borders = sorted(borders)
        pools_between = (
            math.ceil((stop - start) / self._pool_size) for start, stop in pairwise(self._borders)
        )
        self._pool_at_border = list(accumulate(pools_between, initial=0))

        self._pool = lru_cache(2)(self._make_pool)
        self._lock = threading.Lock()
        self._bookmarks = [Bookmark(*bookmark)]

    def _epoch_ends(self) -> Iterator[int]:
        """After how many examples of this plan each corpus has finished the epochs that it is in."""
        for number, (corpus, progress) in enumerate(zip(self.corpora, self.progress, strict=True)):
            for unread in progress.unread_until_epoch_ends(len(corpus)):
                if (needed := self._schedule.needed(number, unread)) is not None:
                    yield needed

    def _choose_pool_size(self, total: int) -> int:
        """A pool is no larger than the data, or sorting would put an example's copies from several epochs together."""
        examples = self._batching.examples
        shortest = min(c.lengths(np.arange(min(len(c), _MEASURED))).mean() for c in self.corpora) + RESERVED
        typical = examples or math.ceil((self._batching.tokens or 0) / shortest)
        size = min(total, max(_POOL, _BATCHES_IN_POOL * typical))
        return max(1, size // examples) * examples if examples else size

    def _examples_before(self, pool: int) -> int:
        border = bisect_right(self._pool_at_border, pool) - 1
        return self._borders[border] + (pool - self._pool_at_border[border]) * self._pool_size

    def _make_pool(self, pool: int) -> _Pool:
        return self._draw(pool, self._examples_before(pool), self._examples_before(pool + 1), self.progress)

    def _draw(self, pool: int, start: int, stop: int, progress: Sequence[Progress]) -> _Pool:
        """The batches of the examples from `start` to `stop` of the plan."""
        firsts, stops = self._schedule.drawn(start), self._schedule.drawn(stop)
        positions, numbers, lengths = [], [], []
        for corpus, read, first, last in zip(self.corpora, progress, firsts, stops, strict=True):
            positions.append(read.unread(np.arange(first, last)))
            numbers.append(self._shuffled(corpus, read.order, positions[-1]))
            lengths.append(corpus.lengths(numbers[-1]))
        corpora = np.repeat(range(len(numbers)), list(map(len, numbers)))
        all_positions, all_numbers, all_lengths = map(np.concatenate, (positions, numbers, lengths))

        mixed = permute(np.arange(stop - start), stop - start, shuffle_key("pool", self._seed, pool))
        cuts = [mixed[places] for places in self._batching.cut(all_lengths[mixed])]
        if self._batching.order != "shuffled":
            order = permute(np.arange(len(cuts)), len(cuts), shuffle_key("batches", self._seed, pool))
            cuts = [cuts[number] for number in order]
        drawn_pool = _Pool([], [], [])
        for rows in cuts:
            longest = int(all_lengths[rows].max()) + RESERVED
            drawn_pool.batches.append(PlannedBatch(corpora[rows], all_numbers[rows], longest))
            drawn_pool.positions.append(all_positions[rows])
            drawn_pool.subwords.append(int(all_lengths[rows, -1].sum()))
        return drawn_pool

    def _shuffled(self, corpus: Lines, order: str, positions: np.ndarray) -> np.ndarray:
        """The examples at these reading positions."""
        epochs, places = np.divmod(positions, len(corpus))
        distinct, which = np.unique(epochs, return_inverse=True)
        keys = np.array([shuffle_key(self._seed, order, epoch) for epoch in distinct], np.uint64)
        return permute(places, len(corpus), keys[which])

    def bookmark_at(self, batch: int) -> Bookmark:
        """Return the bookmark of the pool that holds a batch."""
        with self._lock:
            marks = self._bookmarks
            if batch < marks[0].batches:
                marks[:] = [Bookmark()]
            while marks[-1].batches <= batch:
                last, pool = marks[-1], self._pool(marks[-1].pool)
                batches, subwords = last.batches + len(pool.batches), last.subwords + sum(pool.subwords)
                marks.append(Bookmark(last.pool + 1, batches, subwords))
            return marks[bisect_right(marks, batch, key=lambda mark: mark.batches) - 1]

    def __getitem__(self, batch: int) -> PlannedBatch:
        mark = self.bookmark_at(batch)
        return self._pool(mark.pool).batches[batch - mark.batches]

    def consumed(self, batches: int) -> tuple[int, int]:
        """Return the number of examples and of target subwords in the first `batches` batches."""
        mark = self.bookmark_at(batches)
        pool, taken = self._pool(mark.pool), batches - mark.batches
        examples = self._examples_before(mark.pool) + sum(map(len, pool.positions[:taken]))
        return examples, mark.subwords + sum(pool.subwords[:taken])

    def progress_after(self, batches: int) -> list[Progress]:
        """Return what has been read of each corpus after `batches` batches, including reads before this plan."""
        mark = self.bookmark_at(batches)
        pool, taken = self._pool(mark.pool), batches - mark.batches
        nothing = np.empty(0, np.int64)
        corpora = np.concatenate([nothing, *(batch.corpora for batch in pool.batches[:taken])])
        positions = np.concatenate([nothing, *pool.positions[:taken]])
        in_earlier_pools = self._schedule.drawn(self._examples_before(mark.pool))
        found = []
        for number, (corpus, before) in enumerate(zip(self.corpora, self.progress, strict=True)):
            progress = before.after(in_earlier_pools[number], positions[corpora == number])
            found.append(progress.earliest_first(partial(self._shuffled, corpus, progress.order)))
        return found

    @cached_property
    def _typical(self) -> tuple[float, float]:
        unread = [Progress(corpus.fingerprint) for corpus in self.corpora]
        pool = self._draw(0, 0, self._pool_size, unread)
        return self._pool_size / len(pool.batches), sum(pool.subwords) / self._pool_size + 1

    def typical(self) -> tuple[float, float]:
        """Return the mean examples in a batch and labels in an example, over the first pool of a new run."""
        return self._typical
