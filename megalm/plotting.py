"""The curves of runs, side by side in one image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalm.engine import read_metrics
from megalm.errors import UserError
from megalm.extras import import_extra
from megalm.files import disk_errors

_DEFAULT_METRICS = ("loss", "valid_loss", "grad_norm", "lr", "tokens_per_s", "loss_scale")
_LOG_SCALE = ("grad_norm", "loss_scale")
_FEW_POINTS = 30

Curves = dict[str, tuple[list[int], list[float]]]


def plot_runs(
    runs: Sequence[Path], output: Path | None = None, metrics: Sequence[str] = (), *, by_tokens: bool = False
) -> Path:
    """Draw a panel for each metric, with a line for each run. Returns the image's path."""
    drawing = import_extra("matplotlib.figure", "Plotting")
    files = [run / "metrics.jsonl" if run.is_dir() else run for run in runs]
    curves = {str(run): _read_curves(file) for run, file in zip(runs, files, strict=True)}
    known = sorted({key for run in curves.values() for key in run})
    for name in [*metrics, *["tokens"] * by_tokens]:
        if name not in known:
            raise UserError(f"No run has the metric {name}. They have: {', '.join(known)}.")
    panels = list(metrics) or [name for name in _DEFAULT_METRICS if name in known] or known
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = drawing.Figure(figsize=(5 * columns, 3.4 * rows + 0.5), layout="constrained")
    lines: dict[str, Any] = {}
    for number, name in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, number)
        for colour, (label, run) in enumerate(curves.items()):
            if name in run:
                steps, values = run[name]
                x = np.interp(steps, *run["tokens"]) if by_tokens and "tokens" in run else steps
                marker = "o" if len(steps) <= _FEW_POINTS else None
                (lines[label],) = axes.plot(
                    x, values, color=f"C{colour}", linewidth=1, marker=marker, markersize=3
                )
        axes.set_title(name, parse_math=False)
        axes.set(xlabel="tokens" if by_tokens else "step", yscale="log" if name in _LOG_SCALE else "linear")
        axes.grid(alpha=0.3)
    legend = figure.legend(
        lines.values(), ["run"] * len(lines), loc="outside lower center", ncols=3, frameon=False
    )
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label, parse_math=False)  # A run's name stays text, whatever marks it holds.

    output = output or files[0].with_name("curves.png")
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output is {output}; its name must end in .png, .svg or .pdf.")
    with disk_errors(UserError, f"{output} cannot be written"):
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=120)
    return output


def _read_curves(file: Path) -> Curves:
    curves: Curves = {}
    with disk_errors(UserError, f"{file} cannot be read", "Give a run folder."):
        for row in read_metrics(file):
            for key, value in row.items():
                if key != "step" and isinstance(value, int | float):
                    steps, values = curves.setdefault(key, ([], []))
                    steps.append(row["step"])
                    values.append(value)
    if not curves:
        raise UserError(f"{file} holds no metrics yet.")
    return curves
