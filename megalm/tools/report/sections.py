"""Which metric goes in which section of the page. Every numeric key of every run gets a place."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from megalm.tools.curves import Curve
from megalm.tools.report.axes import Scale
from megalm.tools.report.heatmaps import Heatmap, heatmap
from megalm.tools.report.lines import LineChart, line_chart
from megalm.tools.report.runs import MAX_POINTS, Run
from megalm.tools.report.tables import Table, latest_table

# The first pattern that matches a key decides. The sections appear in this order, and the layers before the last.
_PATTERNS = {
    "Losses": r"loss(/.*)?|train/loss|valid_(loss|bpb)(_ema)?",
    "Losses by source": r"valid_(loss|bpb)(_ema)?/.*",
    "Evaluations": r"(evals/|valid[_/]|test[_/]).*",
    "Optimization": r"lr(/.*)?|grad_norm|loss_scale|skipped_steps",
    "Throughput": r"tokens|tokens_per_s|mfu|peak_memory_mib|padding|time_ms/.*",
    "Other metrics": r".*",
}
_LAYER = re.compile(r"(encoder_)?layer_(\d{1,9})")
_LOW_IS_BAD = ("router_entropy",)


@dataclass(frozen=True)
class LayerFigures:
    kind: str
    overview: LineChart
    heatmaps: list[Heatmap]


@dataclass
class Section:
    title: str
    large_charts: list[LineChart] = field(default_factory=list)
    charts: list[LineChart] = field(default_factory=list)
    layers: list[LayerFigures] = field(default_factory=list)
    table: Table | None = None


def sections(runs: Sequence[Run]) -> list[Section]:
    x_scale = _x_scale(runs)
    keys = list(dict.fromkeys(key for run in runs for key in run.curves))
    layers = _layers_by_kind(keys)
    per_layer = {f"{kind}/{name}" for kind, names in layers.items() for name in names}
    keys_by_title: dict[str, list[str]] = {title: [] for title in _PATTERNS}
    for key in keys:
        if key not in per_layer:
            title = next(
                title for title, pattern in _PATTERNS.items() if re.fullmatch(pattern, key, re.DOTALL)
            )
            keys_by_title[title].append(key)

    result = [_section(title, own_keys, runs, x_scale) for title, own_keys in keys_by_title.items()]
    figures = [_layer_figures(kind, names, runs, x_scale) for kind, names in layers.items()]
    result.insert(-1, Section("Layers", layers=figures))
    return [section for section in result if section.large_charts or section.charts or section.layers]


def _x_scale(runs: Sequence[Run]) -> Scale:
    """All charts share one x axis. It starts at 0, unless all runs are branches that begin much later."""
    low = min(float(run.x(run.first_step)) for run in runs)
    high = max(
        float(run.x(step)) for run in runs for step in (run.last_step, *(r.step for r in run.rollbacks))
    )
    return Scale(low if high / 2 < low < high else 0, max(high, 1))


def _section(title: str, keys: list[str], runs: Sequence[Run], x_scale: Scale) -> Section:
    section = Section(title)
    for key in keys:
        curves = [(run, run.curves[key]) for run in runs if key in run.curves]
        if key == "loss":
            section.large_charts = [line_chart(key, curves, x_scale, large=True), *_close_up(curves, x_scale)]
        else:
            section.charts.append(line_chart(key, curves, x_scale))
    if title in ("Losses by source", "Evaluations"):
        section.table = latest_table(runs, keys)
    return section


def _close_up(curves: Sequence[tuple[Run, Curve]], x_scale: Scale) -> list[LineChart]:
    """The loss falls so far at first that its later course, and the gaps between runs, need a chart of their own."""
    later = Scale(x_scale.low + (x_scale.high - x_scale.low) / 4, x_scale.high)
    parts = [(run, curve[run.x(curve.first_step) >= later.low]) for run, curve in curves]
    parts = [(run, curve) for run, curve in parts if curve.count.sum() > 1]
    if not parts:
        return []
    return [
        line_chart("loss", parts, later, note="close-up of the last three quarters", large=True, bands=False)
    ]


def _layers_by_kind(keys: Sequence[str]) -> dict[str, list[str]]:
    """For each KIND that has a key KIND/layer_N, return the names after the slash in the model's order."""
    names_by_kind = defaultdict(list)
    for key in keys:
        kind, _, name = key.rpartition("/")
        is_score = key.startswith(("valid_", "test_", "evals/"))  # A source may have any name.
        if kind and not is_score and (_LAYER.fullmatch(name) or name in ("embedding", "other")):
            names_by_kind[kind].append(name)
    return {
        kind: sorted(names, key=_depth)
        for kind, names in names_by_kind.items()
        if any(map(_LAYER.fullmatch, names))
    }


def _depth(name: str) -> tuple[int, int]:
    if match := _LAYER.fullmatch(name):
        return 1 if match[1] else 2, int(match[2])
    return 0 if name == "embedding" else 3, 0


def _layer_figures(kind: str, names: list[str], runs: Sequence[Run], x_scale: Scale) -> LayerFigures:
    by_run = [
        (run, layers)
        for run in runs
        if (layers := {name: run.curves[key] for name in names if (key := f"{kind}/{name}") in run.curves})
    ]
    lowest = kind in _LOW_IS_BAD
    shown = [curve.low if lowest else curve.high for _, layers in by_run for curve in layers.values()]
    colours = Scale.covering(np.concatenate(shown), may_be_log=True)
    merged = [(run, Curve.joined(list(layers.values())).binned(MAX_POINTS)) for run, layers in by_run]
    return LayerFigures(
        kind,
        line_chart(kind, merged, x_scale, note="mean and range over the layers"),
        [heatmap(run, layers, x_scale, colours, lowest=lowest) for run, layers in by_run],
    )
