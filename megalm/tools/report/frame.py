"""What line charts and heatmaps share: the plot area, the x axis, and the marks of phases and rollbacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megalm.tools.report.axes import Scale, format_number
from megalm.tools.report.runs import Run

_CHARACTER_WIDTH = 6.2
_LABEL_HEIGHT = 13
_MAX_LABEL_ROWS = 4

Tick = tuple[float, str]


@dataclass(frozen=True)
class PhaseMarks:
    """The borders and names of the phases that `runs` have in common. The names stand at the height `y`."""

    runs: list[Run]
    borders: list[float]
    labels: list[Tick]
    y: float


class Frame:
    """A chart's geometry, in SVG units. `plot_height` is that of the area between the axes."""

    def __init__(
        self, runs: Sequence[Run], x_scale: Scale, width: int, plot_height: int, left: int = 52
    ) -> None:
        self._x_scale = x_scale
        self.width, self.left, self.right = width, left, width - 16
        self.phases = self._phase_marks(runs)
        self.top = 12 + _LABEL_HEIGHT * min(len(self.phases), _MAX_LABEL_ROWS)
        self.bottom = self.top + plot_height
        self.height = self.bottom + 34
        self.x_title = "tokens" if runs[0].by_tokens else "step"
        self.x_ticks = [
            (float(self._position(tick)), format_number(tick, 7))
            for tick in x_scale.ticks()
            if abs(tick - round(tick)) < 1e-6
        ]
        self.rollbacks = [
            (run, max(self.left, float(self.x(run, rollback.back_to))), x)
            for run in runs
            for rollback in run.rollbacks
            if self.left <= (x := float(self.x(run, rollback.step))) <= self.right
        ]

    def x(self, run: Run, steps: Any) -> np.ndarray:
        return self._position(run.x(steps))

    def _position(self, x: Any) -> np.ndarray:
        return np.round(self.left + self._x_scale.fraction(x) * (self.right - self.left), 1)

    def _phase_marks(self, runs: Sequence[Run]) -> list[PhaseMarks]:
        sharing: dict[tuple[Tick, ...], list[Run]] = defaultdict(list)
        for run in runs:
            visible = [phase for phase in run.phases if self.x(run, phase.end) > self.left]
            if starts := tuple((max(self.left, float(self.x(run, p.start))), p.name) for p in visible):
                sharing[starts].append(run)
        marks = []
        for row, (starts, group) in enumerate(sharing.items(), start=1):
            ends = [*(x for x, _ in starts[1:]), self.width]
            labels = [(x, shortened(name, end - x - 4)) for (x, name), end in zip(starts, ends, strict=True)]
            borders = [x for x, _ in starts if x > self.left]
            marks.append(
                PhaseMarks(group, borders, labels if row <= _MAX_LABEL_ROWS else [], row * _LABEL_HEIGHT)
            )
        return marks


def shortened(text: str, width: float) -> str:
    """Cut a label to the room that it has."""
    room = int(width / _CHARACTER_WIDTH)
    if len(text) <= room:
        return text
    return text[: room - 1] + "…" if room > 2 else ""
