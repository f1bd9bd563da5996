"""Progress on stderr: a bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from megalm.runtime.logs import tolerate_closed_output
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult

_log = logging.getLogger(__name__)

_FORMATS = {
    "loss": "loss {:.4f}",
    "grad_norm": "norm {:.3g}",
    "lr": "lr {:.2e}",
    "loss_scale": "scale {:g}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "padding": "padding {:.0%}",
    "mfu": "MFU {:.0%}",
    "peak_memory_mib": "{:,} MiB",
    "skipped": "skipped: {}",
}
_SMOOTHING = 0.05


class Console(Callback):
    """Shows a progress bar on a terminal, and logs each row of metrics unless `lines` is false."""

    def __init__(self, unit: str = "tokens", *, lines: bool = True) -> None:
        self._unit, self._lines = unit, lines
        self._bar: Any = None
        self._pace: float | None = None  # Smoothed seconds per step, including evaluation and saving.
        self._last_time: float | None = None

    def start(self, loop: Loop) -> None:
        self._loop = loop
        tolerate_closed_output()  # For a script that calls `train` itself.
        if sys.stderr.isatty():
            from rich import console, progress

            columns = (
                progress.MofNCompleteColumn(),
                progress.BarColumn(None),
                progress.TextColumn("{task.description}"),
            )
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), expand=True, refresh_per_second=4
            )
            self._task = self._bar.add_task("", total=loop.last_step, completed=loop.progress.step)
            self._bar.start()

    def after_step(self, loop: Loop, result: StepResult) -> None:
        now = time.monotonic()
        if self._last_time is not None:  # The first step is slow, and says little.
            taken = now - self._last_time
            self._pace = taken if self._pace is None else self._pace + _SMOOTHING * (taken - self._pace)
        self._last_time = now
        if self._bar is not None and result.tokens:
            rate = result.tokens / loop.step_seconds
            text = f"loss {result.loss:.4f}  {rate:,.0f} {self._unit}/s  {self._time_left()}"
            self._bar.update(self._task, completed=loop.progress.step, description=text)

    def _time_left(self) -> str:
        loop = self._loop
        seconds = (self._pace or loop.step_seconds) * (loop.last_step - loop.progress.step)
        return f"{timedelta(seconds=round(seconds))} left"

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        if not self._lines or "weight_norm/embedding" in row:  # Per-layer figures would fill the screen.
            return
        if "loss" in row or "skipped" in row:
            if self._bar is not None:
                return
            parts = [
                *(form.format(row[key]) for key, form in _FORMATS.items() if key in row),
                self._time_left(),
            ]
        else:
            numbers = {key: value for key, value in row.items() if key != "step"}
            parts = [
                f"{key} {value:{'' if isinstance(value, int) else '.4f'}}" for key, value in numbers.items()
            ]
        _log.info("step %d/%d | %s", row["step"], self._loop.last_step, " | ".join(parts))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
