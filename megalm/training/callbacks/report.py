"""The training rows of the metrics: loss, speed, memory and where the time goes."""

from itertools import zip_longest
from typing import Any

from megalm.runtime.hardware import peak_memory
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult


class Report(Callback):
    """Logs a row every few steps. Losses are those of the latest step, and speeds and times are means since the last
    row.

    `peak_tokens_per_s` is the throughput at an MFU of 100%.
    """

    def __init__(self, every: int, peak_tokens_per_s: float | None = None, phase: str | None = None) -> None:
        self._every, self._phase = every, phase
        self._peak_tokens_per_s = peak_tokens_per_s
        self._steps, self._tokens, self._seconds = 0, 0, 0.0
        self._tallies: list[int] = []
        self._terms: dict[str, float] = {}

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if result.skipped == "skip_steps":
            if loop.is_due(self._every):
                loop.record({"skipped": result.skipped})
            return
        self._steps += 1
        self._terms |= result.terms
        self._tokens += result.tokens
        self._seconds += loop.step_seconds
        self._tallies = [sum(pair) for pair in zip_longest(self._tallies, result.tallies, fillvalue=0)]
        if loop.is_due(self._every):
            loop.record(self._row(loop, result))
            self._steps, self._tokens, self._seconds, self._tallies, self._terms = 0, 0, 0.0, [], {}
        elif not self._every:
            loop.timers.collect()  # Or GPU events would pile up.

    def _row(self, loop: Loop, result: StepResult) -> dict[str, Any]:
        rate = self._tokens / self._seconds
        row: dict[str, Any] = {
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "tokens": loop.progress.tokens,
            "tokens_per_s": rate,
            **loop.task.summarize(self._tallies),
        }
        if self._phase is not None:
            row["phase"] = self._phase
        if len(loop.task.terms) > 1:
            row.update({f"loss/{name}": value for name, value in self._terms.items()})
        if result.loss_scale is not None:
            row["loss_scale"] = result.loss_scale
        if result.skipped:
            row["skipped"] = result.skipped
        if loop.progress.skipped_steps:
            row["skipped_steps"] = loop.progress.skipped_steps
        if self._peak_tokens_per_s:
            row["mfu"] = round(rate / self._peak_tokens_per_s, 4)
        row["peak_memory_mib"] = round(peak_memory(loop.world.device) / 2**20)
        phases = {"step": self._seconds, **loop.timers.collect()}
        times = {f"time_ms/{name}": round(1000 * total / self._steps, 3) for name, total in phases.items()}
        return row | times
