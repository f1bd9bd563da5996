"""Heatmaps of a per-layer metric, with a row for each layer. The cells are a PNG, which stays small at any depth."""

import base64
import math
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from megalm.tools.curves import Curve
from megalm.tools.report.axes import Scale, format_number
from megalm.tools.report.frame import Frame, Tick, shortened
from megalm.tools.report.runs import Run
from megalm.tools.signed_output import png_chunk

_COLUMNS = 128
_LEFT = 76
_LABEL_HEIGHT = 12
# A cell is one byte. The values take the levels from 0 to _TOP_LEVEL.
_TOP_LEVEL, _NOT_FINITE, _EMPTY = 253, 254, 255
# Viridis, whose lightness rises steadily, so that it reads the same with any colour vision.
_RAMP = ("440154", "472d7b", "3b528b", "2c728e", "21918c", "28ae80", "5ec962", "addc30", "fde725")
_NOT_FINITE_COLOUR = "ff5ad2"


@dataclass(frozen=True)
class Heatmap:
    """`cells` and `ramp` are data URLs. `hover` lets page.js turn a cell's level back into its value."""

    run: Run
    note: str
    frame: Frame
    y_ticks: list[Tick]
    cells: str
    ramp: str
    ramp_ticks: list[Tick]
    not_finite: list[tuple[float, float]]
    hover: dict[str, Any]


def heatmap(
    run: Run, layers: Mapping[str, Curve], x_scale: Scale, colours: Scale, *, lowest: bool
) -> Heatmap:
    """A cell that covers several values has the highest of them, or the `lowest`. The first layer is on top."""
    frame = Frame([run], x_scale, 400, min(max(144, 3 * len(layers)), 400), left=_LEFT)
    levels = np.stack([_row(run, curve, x_scale, colours, lowest) for curve in layers.values()])
    width, row_height = frame.right - frame.left, (frame.bottom - frame.top) / len(layers)
    centres = np.round(frame.top + (np.arange(len(layers)) + 0.5) * row_height, 1).tolist()
    names = list(layers)
    labelled = np.linspace(0, len(names) - 1, min(len(names), math.floor(len(names) * row_height / 24) + 1))
    rows = range(len(names)) if row_height >= _LABEL_HEIGHT else np.round(labelled).astype(int)
    short_names = [name.replace("encoder_layer_", "encoder ").replace("layer_", "layer ") for name in names]
    broken = levels == _NOT_FINITE
    return Heatmap(
        run,
        note="log scale" if colours.log else "",
        frame=frame,
        y_ticks=[(centres[row], shortened(short_names[row], _LEFT - 4)) for row in rows],
        cells=_png_url(levels),
        ramp=_png_url(np.arange(_TOP_LEVEL + 1, dtype=np.uint8)[None]),
        ramp_ticks=[
            (round(frame.left + float(colours.fraction(tick)) * width, 1), format_number(tick, 7))
            for tick in colours.ticks()
        ],
        not_finite=[
            (round(frame.left + (column + 0.5) * width / _COLUMNS, 1), centres[broken[:, column].argmax()])
            for column in np.flatnonzero(broken.any(axis=0)).tolist()
        ],
        hover={
            "rows": names,
            "columns": _COLUMNS,
            "levels": base64.b64encode(levels.tobytes()).decode(),
            "top": _TOP_LEVEL,
            "x": [x_scale.low, x_scale.high],
            "unit": frame.x_title,
            "range": [colours.low, colours.high],
            "log": colours.log,
        },
    )


def _row(run: Run, curve: Curve, x_scale: Scale, colours: Scale, lowest: bool) -> np.ndarray:
    """Return one layer's levels. A value also fills the empty columns since the value before it."""
    columns = np.clip(x_scale.fraction(run.x(curve.steps)) * _COLUMNS, 0, _COLUMNS - 1).astype(int)
    filled, starts = np.unique(columns, return_index=True)
    values = np.fmin.reduceat(curve.low, starts) if lowest else np.fmax.reduceat(curve.high, starts)
    levels = np.round(colours.fraction(values) * _TOP_LEVEL)
    levels[np.add.reduceat(curve.not_finite, starts) > 0] = _NOT_FINITE
    first_width = filled[1] - filled[0] if len(filled) > 1 else 4
    covered = np.arange(max(0, filled[0] - first_width), filled[-1] + 1)
    row = np.full(_COLUMNS, _EMPTY, dtype=np.uint8)
    row[covered] = levels[np.searchsorted(filled, covered)]
    return row


def _png_url(levels: np.ndarray) -> str:
    """Encode [rows, columns] levels as a PNG with a palette, in which the empty level is transparent."""
    stops = np.array([list(bytes.fromhex(colour)) for colour in _RAMP])
    positions = np.linspace(0, len(stops) - 1, _TOP_LEVEL + 1)
    ramp = np.stack([np.interp(positions, np.arange(len(stops)), channel) for channel in stops.T], axis=1)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 8, 3, 0, 0, 0),
        b"PLTE": ramp.round().astype(np.uint8).tobytes() + bytes.fromhex(_NOT_FINITE_COLOUR) + bytes(3),
        b"tRNS": b"\xff" * _EMPTY + b"\0",
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in levels)),
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(kind, data) for kind, data in chunks.items())
    return "data:image/png;base64," + base64.b64encode(png).decode()
