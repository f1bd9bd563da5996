"""Reading a metrics.jsonl as one curve for each metric, in bounded memory if the curves may be binned."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors
from megalm.training import read_metrics

METRICS_FILE = "metrics.jsonl"
_VALUES_PER_CHUNK = 500_000
_NUMBER_TYPES = {int, float, type(None)}  # A number that is not finite is logged as null.

Row = dict[str, Any]


@dataclass(frozen=True)
class Curve:
    """A metric over the steps. Each point is one logged value, or a bin of them. All arrays are [points]."""

    first_step: np.ndarray
    last_step: np.ndarray
    count: np.ndarray  # The number of finite values.
    not_finite: np.ndarray  # The number of the others.
    total: np.ndarray
    low: np.ndarray  # NaN where no value is finite, as `high` is.
    high: np.ndarray
    latest: np.ndarray  # The value at `last_step`.

    @classmethod
    def of(cls, steps: np.ndarray, values: np.ndarray) -> "Curve":
        finite = np.isfinite(values)
        values = np.where(finite, values, np.nan)
        return cls(steps, steps, 1 * finite, 1 * ~finite, np.nan_to_num(values), values, values, values)

    @classmethod
    def joined(cls, curves: Sequence["Curve"]) -> "Curve":
        whole = cls(*(np.concatenate([getattr(c, field.name) for c in curves]) for field in fields(cls)))
        return whole[np.argsort(whole.last_step, kind="stable")]

    def __len__(self) -> int:
        return len(self.count)

    def __getitem__(self, points: np.ndarray) -> "Curve":
        return Curve(*(getattr(self, field.name)[points] for field in fields(self)))

    @property
    def steps(self) -> np.ndarray:
        return (self.first_step + self.last_step) / 2

    @property
    def mean(self) -> np.ndarray:
        return np.where(self.count > 0, self.total / np.maximum(self.count, 1), np.nan)

    def binned(self, max_points: int) -> "Curve":
        """Merge the points into at most `max_points` bins of equally many steps.

        The width is a power of two, so binning a curve in parts gives the same bins as binning it whole.
        """
        first, last, width = int(self.first_step.min()), int(self.last_step[-1]), 1
        while last // width - first // width >= max_points:
            width *= 2
        _, starts = np.unique(self.last_step // width, return_index=True)
        ends = np.append(starts[1:], len(self)) - 1
        return Curve(
            first_step=np.minimum.reduceat(self.first_step, starts),
            last_step=self.last_step[ends],
            count=np.add.reduceat(self.count, starts),
            not_finite=np.add.reduceat(self.not_finite, starts),
            total=np.add.reduceat(self.total, starts),
            low=np.fmin.reduceat(self.low, starts),
            high=np.fmax.reduceat(self.high, starts),
            latest=self.latest[ends],
        )

    def limited(self, max_points: int) -> "Curve":
        """Bin the curve only if it stands for more than `max_points` values."""
        return self.binned(max_points) if (self.count + self.not_finite).sum() > max_points else self


def metrics_file(run: Path) -> Path:
    """A run is named by its folder or by its file of metrics."""
    return run / METRICS_FILE if run.is_dir() else run


def read_curves(
    file: Path, max_points: int | None = None, on_row: Callable[[Row], None] | None = None
) -> dict[str, Curve]:
    """Return the curve of each numeric key, in the order in which the keys appear. `on_row` sees every row."""
    parts: dict[str, list[Curve]] = defaultdict(list)
    with disk_errors(UserError, f"{file} cannot be read", "Give a run folder."):
        for table in _tables(read_metrics(file), on_row):
            for key, curve in _columns(table):
                parts[key].append(curve)
                if max_points is not None:
                    parts[key] = [Curve.joined(parts[key]).limited(max_points)]
    if not parts:
        raise UserError(f"{file} holds no metrics yet.")
    return {key: Curve.joined(curves) for key, curves in parts.items()}


def _tables(rows: Iterable[Row], on_row: Callable[[Row], None] | None) -> Iterator[list[Row]]:
    """Group the rows of each chunk of the file by their keys, so that numpy can convert whole columns."""
    tables: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    values = 0
    for row in rows:
        if on_row is not None:
            on_row(row)
        tables[tuple(row)].append(row)
        values += len(row)
        if values >= _VALUES_PER_CHUNK:
            yield from tables.values()
            tables, values = defaultdict(list), 0
    yield from tables.values()


def _columns(table: list[Row]) -> Iterator[tuple[str, Curve]]:
    columns = dict(zip(table[0], zip(*(row.values() for row in table), strict=True), strict=True))
    steps = np.array(columns.pop("step"), dtype=float)
    for key, column in columns.items():
        if set(map(type, column)) <= _NUMBER_TYPES:
            yield key, Curve.of(steps, np.array(column, dtype=float))
        elif numeric := [index for index, value in enumerate(column) if isinstance(value, int | float)]:
            yield key, Curve.of(steps[numeric], np.array([column[index] for index in numeric], dtype=float))
