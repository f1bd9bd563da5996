"""Plotting the training curves of runs side by side in one image."""

import hashlib
import io
import math
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra
from megalm.runtime.files import disk_errors, replace_file
from megalm.training import read_metrics

_DEFAULT_METRICS = ("loss", "valid_loss", "grad_norm", "lr", "tokens_per_s", "loss_scale")
_LOG_SCALE = ("grad_norm", "loss_scale")
_FEW_POINTS = 30
_DPI = 120
_DEFAULT_NAME = "curves.png"
_SIGNATURE = b"Drawn by megalm plot, sha256 "

Curves = dict[str, tuple[list[int], list[float]]]


def plot_runs(
    runs: Sequence[Path], output: Path | None = None, metrics: Sequence[str] = (), *, by_tokens: bool = False
) -> Path:
    """Draw a panel for each metric, with a line for each run. Returns the image's path."""
    drawing = import_extra("matplotlib.figure", "Plotting")
    files = [run / "metrics.jsonl" if run.is_dir() else run for run in runs]
    output = output or files[0].with_name(_DEFAULT_NAME)
    image_format = output.suffix.lower().removeprefix(".")
    if image_format not in ("png", "svg", "pdf"):
        raise UserError(f"--output is {output}; its name must end in .png, .svg or .pdf.")
    with disk_errors(UserError, f"{output} cannot be written"):
        if (output.exists() or output.is_symlink()) and not _is_own_image(output, image_format):
            raise UserError(
                f"{output} exists, and megalm did not draw it, or it has been changed since. "
                "Choose another --output, or move that file away."
            )
    curves = {str(run): _read_curves(file) for run, file in zip(runs, files, strict=True)}
    known = sorted({key for run in curves.values() for key in run})
    for name in [*metrics, "tokens"] if by_tokens else metrics:
        if name not in known:
            raise UserError(f"No run has the metric {name}. They have: {', '.join(known)}.")
    panels = list(metrics) or [name for name in _DEFAULT_METRICS if name in known] or known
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
    with disk_errors(UserError, f"{output} cannot be written"):
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_file(output.resolve(), _signed(image.getvalue(), image_format))
    return output


def _inches(rows: int, columns: int) -> tuple[float, float]:
    return 5 * columns, 3.4 * rows + 0.5


def _signed(image: bytes, image_format: str) -> bytes:
    """Embed the image's checksum in a comment. It later proves that megalm drew the file and may replace it."""
    comment = _comment(_SIGNATURE + hashlib.sha256(image).hexdigest().encode(), image_format)
    if image_format == "png":
        offset = image.rfind(b"\0\0\0\0IEND")
    elif image_format == "pdf":
        offset = image.rfind(b"startxref")  # The byte offsets that a PDF records all lie before this.
    else:
        offset = len(image)
    return image[:offset] + comment + image[offset:]


def _comment(text: bytes, image_format: str) -> bytes:
    if image_format == "png":
        data = b"Comment\0" + text
        return struct.pack(">I", len(data)) + b"tEXt" + data + struct.pack(">I", zlib.crc32(b"tEXt" + data))
    return b"% " + text + b"\n" if image_format == "pdf" else b"<!-- " + text + b" -->\n"


def _is_own_image(path: Path, image_format: str) -> bool:
    if not path.is_file():
        return False
    content = path.read_bytes()
    if signature := re.search(_SIGNATURE + b"[0-9a-f]{64}", content):
        unsigned = content.replace(_comment(signature[0], image_format), b"")
        return _signed(unsigned, image_format) == content
    return _is_unsigned_default_image(path, content)


def _is_unsigned_default_image(path: Path, content: bytes) -> bool:
    """Recognise a run's curves.png from version 0.1.0, which signed nothing, by its software tag and exact size."""
    in_run_folder = path.name == _DEFAULT_NAME and path.with_name("metrics.jsonl").is_file()
    if not in_run_folder or path.is_symlink() or b"Software\0Matplotlib" not in content[:100]:
        return False
    pixels = struct.unpack(">II", content[16:24])
    sizes = (_inches(rows, columns) for rows in range(1, 10) for columns in (1, 2, 3))
    return any(math.dist(pixels, (width * _DPI, height * _DPI)) <= 1 for width, height in sizes)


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
