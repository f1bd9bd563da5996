"""Several sources, interleaved by weight."""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np

from data_utils.errors import DataError
from data_utils.sampling.schedule import Schedule
from data_utils.sampling.weights import integer_weights
from data_utils.sampling.windows import Windows

_REMOTE_SOURCES_AT_ONCE = 16


class Blend:
    """A weighted mixture of datasets: an endless sequence of samples, drawn from `sources` in the ratio of `weights`.

    Each source is read in its own order, and begins a new epoch when it runs out. Without weights,
    sources are weighted by size, so an epoch of the blend is one epoch of each. `starts` says how many
    samples of each source were used before this blend's sample 0.
    """

    def __init__(
        self,
        sources: Sequence[Windows],
        weights: Sequence[float] | None = None,
        *,
        starts: Sequence[int] | None = None,
    ) -> None:
        if not sources:
            raise DataError("A blend has no sources. Give it at least one.")
        self.sources = list(sources)
        self.starts = [0] * len(sources) if starts is None else [operator.index(start) for start in starts]
        weights = [len(source) for source in sources] if weights is None else weights
        for what, values in (("weights", weights), ("starts", self.starts)):
            if len(values) != len(sources):
                raise DataError(
                    f"A blend of {len(sources)} sources has {len(values)} {what}. Give one for each."
                )
        if min(self.starts) < 0:
            raise DataError(
                f"The blend's starts are {self.starts}. They count samples, so none may be negative."
            )
        for source in sources:
            if _layout(source) != _layout(sources[0]):
                raise DataError(
                    f"{source.name} and {sources[0].name} differ in sequence length or resets. "
                    "Give every source of a blend the same."
                )
        self._schedule = Schedule(integer_weights(weights, "blend"))

    def read(self, indices: Iterable[int]) -> dict[str, np.ndarray]:
        """Return the samples at `indices`, as the dict of arrays that `PackedWindows.read` returns."""
        rows, wanted = defaultdict(list), defaultdict(list)
        for row, index in enumerate(indices):
            number, sample = self.locate(index)
            source = self.sources[number]
            rows[number].append(row)
            # A source without a seed has one order only, which it repeats.
            wanted[number].append(sample % len(source) if source.seed is None else sample)
        pieces = _read_each([(self.sources[number], samples) for number, samples in wanted.items()])
        if len(pieces) <= 1:
            return pieces[0] if pieces else self.sources[0].read([])
        order = np.argsort(np.concatenate(list(rows.values())))
        return {key: np.concatenate([piece[key] for piece in pieces])[order] for key in pieces[0]}

    def locate(self, index: int) -> tuple[int, int]:
        """Return the index of the source that a sample comes from, and the sample's index in that source."""
        number, before = self._schedule.locate(_not_negative(index))
        return number, self.starts[number] + before

    def drawn(self, n: int) -> list[int]:
        """Return how many of the first `n` samples come from each source."""
        return self._schedule.drawn(_not_negative(n))

    def used(self, n: int) -> list[int]:
        """Return `starts` plus `drawn(n)` for each source. Pass it as `starts` to continue with other weights."""
        return [start + count for start, count in zip(self.starts, self.drawn(n), strict=True)]

    def repeats(self, n: int) -> list[float]:
        """Return the number of epochs read from each source after `n` samples, including `starts`."""
        return [count / len(source) for count, source in zip(self.used(n), self.sources, strict=True)]


def _read_each(reads: Sequence[tuple[Windows, list[int]]]) -> list[dict[str, np.ndarray]]:
    """Remote sources are read side by side, so that their round trips overlap."""
    if sum(source.is_remote for source, _ in reads) < 2:
        return [source.read(samples) for source, samples in reads]
    with ThreadPoolExecutor(_REMOTE_SOURCES_AT_ONCE) as pool:
        return list(pool.map(lambda read: read[0].read(read[1]), reads))


def _layout(source: Windows) -> tuple[int, bool, bool]:
    return source.seq_len, source.reset_positions, source.reset_attention


def _not_negative(index: int) -> int:
    if index < 0:
        raise IndexError(f"Sample {index} is before the start of the blend")
    return operator.index(index)


class RowStreams(Blend):
    """Batches in which each row continues the same row of the previous batch, as Transformer-XL's memory needs.

    The concatenated sources form one ring of `count` samples. Row b of batch t is its sample
    t + b * (count // rows). Sample i of this sequence is row i % rows of batch i // rows.
    """

    def __init__(self, sources: Sequence[Windows], rows: int, *, starts: Sequence[int] | None = None) -> None:
        super().__init__(sources, starts=starts)
        self._firsts = list(accumulate(map(len, sources), initial=0))
        self._rows = rows
        if self._firsts[-1] < rows:
            raise DataError(
                f"The training data makes {self._firsts[-1]} samples, and each of the batch's {rows} rows needs "
                "its own. Add data, or lower the batch or the sequence length."
            )

    def locate(self, index: int) -> tuple[int, int]:
        """Return the index of the source that a sample comes from, and the sample's index in that source."""
        count = self._firsts[-1]
        batch, row = divmod(_not_negative(index), self._rows)
        sample = (sum(self.starts) // self._rows + batch + row * (count // self._rows)) % count
        number = bisect_right(self._firsts, sample) - 1
        return number, sample - self._firsts[number]

    def drawn(self, n: int) -> list[int]:
        """Estimate how many of the first `n` samples come from each source. It is exact at the end of each epoch."""
        totals = [n * first // self._firsts[-1] for first in self._firsts]
        return [stop - start for start, stop in pairwise(totals)]
