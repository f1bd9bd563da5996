"""Plotting the training curves of runs side by side in one image."""

import io
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra
from megalm.tools.curves import METRICS_FILE, metrics_file, read_curves
from megalm.tools.signed_output import SignedOutput

_DEFAULT_METRICS = ("loss", "valid_loss", "grad_norm", "lr", "tokens_per_s", "loss_scale")
_LOG_SCALE = ("grad_norm", "loss_scale")
_FEW_POINTS = 30
_DPI = 120
_DEFAULT_NAME = "curves.png"


def plot_runs(
    runs: Sequence[Path], output: Path | None = None, metrics: Sequence[str] = (), *, by_tokens: bool = False
) -> Path:
    """Draw a panel for each metric, with a line for each run. Returns the image's path."""
    drawing = import_extra("matplotlib.figure", "Plotting")
    files = [metrics_file(run) for run in runs]
    output = output or files[0].with_name(_DEFAULT_NAME)
    image_format = output.suffix.lower().removeprefix(".")
    if image_format not in ("png", "svg", "pdf"):
        raise UserError(f"--output is {output}; its name must end in .png, .svg or .pdf.")
    destination = SignedOutput(output, "plot", _is_unsigned_default_image)
    curves = {str(run): _finite_points(file) for run, file in zip(runs, files, strict=True)}
    known = sorted({key for run in curves.values() for key in run})
    for name in [*metrics, "tokens"] if by_tokens else metrics:
        if name not in known:
            raise UserError(f"No run has the metric {name}. They have: {', '.join(known)}.")
    panels = list(metrics) or [name for name in _DEFAULT_METRICS if name in known] or known
    if not panels:
        raise UserError(f"{files[0]} holds no finite metrics yet.")
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = drawing.Figure(figsize=_inches(rows, columns), layout="constrained")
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
        text.set(text=label, parse_math=False)  # matplotlib would read $ as math and hide a leading _.

    image = io.BytesIO()
    figure.savefig(image, format=image_format, dpi=_DPI)
    destination.write(image.getvalue())
    return output


def _inches(rows: int, columns: int) -> tuple[float, float]:
    return 5 * columns, 3.4 * rows + 0.5


def _is_unsigned_default_image(path: Path, content: bytes) -> bool:
    """Recognise a run's curves.png from version 0.1.0, which signed nothing, by its software tag and exact size."""
    in_run_folder = path.name == _DEFAULT_NAME and path.with_name(METRICS_FILE).is_file()
    if not in_run_folder or path.is_symlink() or b"Software\0Matplotlib" not in content[:100]:
        return False
    pixels = struct.unpack(">II", content[16:24])
    sizes = (_inches(rows, columns) for rows in range(1, 10) for columns in (1, 2, 3))
    return any(math.dist(pixels, (width * _DPI, height * _DPI)) <= 1 for width, height in sizes)


def _finite_points(file: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    finite = {key: curve[curve.count > 0] for key, curve in read_curves(file).items()}
    return {key: (curve.steps, curve.mean) for key, curve in finite.items() if len(curve)}
