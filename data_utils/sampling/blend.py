"""Several sources, interleaved by weight."""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from data_utils.errors import DataError
from data_utils.sampling.schedule import Schedule
from data_utils.sampling.weights import whole_weights
from data_utils.sampling.windows import Windows


class Blend:
    """An endless sequence of samples, drawn from its sources in the ratio of `weights`.

    Each source is read in its own order, and begins a new epoch when it runs out. Without weights,
    sources count by size, so an epoch of the blend is one epoch of each. `starts` says how many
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
        self._schedule = Schedule(whole_weights(weights, "blend"))

    def read(self, indices: Iterable[int]) -> dict[str, np.ndarray]:
        """The samples at `indices`, in the form of `Windows.read`."""
        rows, wanted = defaultdict(list), defaultdict(list)
        for row, index in enumerate(indices):
            number, sample = self.locate(index)
            source = self.sources[number]
            rows[number].append(row)
            # A source without a seed has one order only, which it repeats.
            wanted[number].append(sample % len(source) if source.seed is None else sample)
        pieces = [self.sources[number].read(samples) for number, samples in wanted.items()]
        if len(pieces) <= 1:
            return pieces[0] if pieces else self.sources[0].read([])
        order = np.argsort(np.concatenate(list(rows.values())))
        return {key: np.concatenate([piece[key] for piece in pieces])[order] for key in pieces[0]}

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the source that a sample comes from, and its sample index there."""
        number, before = self._schedule.locate(_not_negative(index))
        return number, self.starts[number] + before

    def drawn(self, n: int) -> list[int]:
        """How many of the blend's first n samples come from each source."""
        return self._schedule.drawn(_not_negative(n))

    def used(self, n: int) -> list[int]:
        """`starts` plus `drawn(n)`: the `starts` of a blend that takes over after n samples."""
        return [start + count for start, count in zip(self.starts, self.drawn(n), strict=True)]

    def repeats(self, n: int) -> list[float]:
        """The epochs of each source after n samples, `starts` included. Above 1, data is seen again."""
        return [count / len(source) for count, source in zip(self.used(n), self.sources, strict=True)]


def _layout(source: Windows) -> tuple[int, bool, bool]:
    return source.seq_len, source.reset_positions, source.reset_attention


def _not_negative(index: int) -> int:
    if index < 0:
        raise IndexError(f"Sample {index} is before the start of the blend")
    return operator.index(index)


class RowStreams(Blend):
    """Batches whose rows continue from one to the next, for a model with memory.

    The sources, end to end, are one ring of `count` samples. Row b of batch t is its sample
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
        count, (batch, row) = self._firsts[-1], divmod(_not_negative(index), self._rows)
        sample = (sum(self.starts) // self._rows + batch + row * (count // self._rows)) % count
        number = bisect_right(self._firsts, sample) - 1
        return number, sample - self._firsts[number]

    def drawn(self, n: int) -> list[int]:
        """By the sources' sizes, which is exact at the end of each epoch."""
        return [b - a for a, b in pairwise(n * first // self._firsts[-1] for first in self._firsts)]
