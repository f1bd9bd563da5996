"""Line charts, with a line for each run. A binned curve is its mean, in a band from its minimum to its maximum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megalm.tools.curves import Curve
from megalm.tools.report.axes import Scale, format_number
from megalm.tools.report.frame import Frame, Tick
from megalm.tools.report.runs import MAX_POINTS, Run

_FEW_POINTS = 30
_PADDING = 7
# These start near zero, and a logarithmic axis would hide their shape.
_ALWAYS_LINEAR = ("lr", "tokens")


@dataclass(frozen=True)
class Line:
    """`path`, `band` and `dots` are SVG path data. `hover` has the numbers that page.js shows for each point."""

    run: Run
    path: str
    band: str
    dots: str
    not_finite: list[float]
    hover: dict[str, Any]


@dataclass(frozen=True)
class LineChart:
    title: str
    note: str
    frame: Frame
    y_ticks: list[Tick]
    lines: list[Line]


def line_chart(
    title: str,
    curves: Sequence[tuple[Run, Curve]],
    x_scale: Scale,
    *,
    note: str = "",
    large: bool = False,
    bands: bool = True,
) -> LineChart:
    frame = Frame([run for run, _ in curves], x_scale, *((610, 260) if large else (400, 170)))
    curves = [(run, curve.limited(MAX_POINTS if large else MAX_POINTS // 2)) for run, curve in curves]
    drawn = [part for _, c in curves for part in ((c.low, c.high) if bands else (c.mean,))]
    y_scale = Scale.covering(np.concatenate(drawn), may_be_log=title.partition("/")[0] not in _ALWAYS_LINEAR)

    def y(values: Any) -> np.ndarray:
        height = frame.bottom - frame.top - 2 * _PADDING
        return np.round(frame.bottom - _PADDING - y_scale.fraction(values) * height, 1)

    lines = []
    for run, curve in curves:
        x, finite = frame.x(run, curve.steps), curve.count > 0
        has_band = bands and bool((curve.high > curve.low).any())
        pieces = _finite_pieces(finite)
        mean, low, high = y(curve.mean), y(curve.low), y(curve.high)
        outlines = (f"M{_points(x[p], high[p])} {_points(x[p[::-1]], low[p[::-1]])}Z" for p in pieces)
        dotted = [point for p in pieces if len(p) == 1 or len(curve) <= _FEW_POINTS for point in p]
        lines.append(
            Line(
                run,
                path="".join(f"M{_points(x[p], mean[p])}" for p in pieces if len(p) > 1),
                band="".join(outlines) if has_band else "",
                dots="".join(f"M{x[point]:g},{mean[point]:g}h0" for point in dotted),
                not_finite=np.unique(np.round(x[curve.not_finite > 0] / 3) * 3).tolist(),
                hover=_hover(curve, x),
            )
        )
    has_values = any(curve.count.any() for _, curve in curves)
    ticks = [(float(y(tick)), format_number(tick, 7)) for tick in y_scale.ticks() if has_values]
    notes = [note, "log scale" if y_scale.log else "", "" if has_values else "no finite value"]
    return LineChart(title, ", ".join(filter(None, notes)), frame, ticks, lines)


def _finite_pieces(finite: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each unbroken sequence of finite points."""
    indices = np.flatnonzero(finite)
    return [piece for piece in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(piece)]


def _points(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{a:g},{b:g}" for a, b in zip(x.tolist(), y.tolist(), strict=True))


def _hover(curve: Curve, x: np.ndarray) -> dict[str, Any]:
    hover = {"x": x.tolist(), "step": curve.last_step.astype(int).tolist(), "mean": _rounded(curve.mean)}
    if (curve.first_step < curve.last_step).any():
        hover["first"] = curve.first_step.astype(int).tolist()
    if (curve.high > curve.low).any():
        hover |= {"low": _rounded(curve.low), "high": _rounded(curve.high)}
    return hover


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values.tolist()]
