"""The page's tables of numbers: the summary, the phases, the rollbacks and the latest evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass

from megalm.tools.report.axes import format_number
from megalm.tools.report.configs import flatten
from megalm.tools.report.phases import planned_phases
from megalm.tools.report.runs import Run

_NOTHING = "–"


@dataclass(frozen=True)
class Table:
    """The page shows a cell that is a Run as the run's name, with a sample of its line."""

    header: Sequence[str | Run]
    rows: Sequence[Sequence[str | Run]]


def summary_table(runs: Sequence[Run]) -> Table:
    columns: dict[str, Sequence[str | Run]] = {
        "Run": runs,
        "Last step": [f"{run.last_step:,}" for run in runs],
        "Tokens": [_latest(run, "tokens") for run in runs],
        "Last loss": [_latest(run, "loss") for run in runs],
        "Last valid_loss": [_latest(run, "valid_loss") for run in runs],
        "Mean tokens/s": [_mean(run, "tokens_per_s") for run in runs],
        "Skipped steps": [_latest(run, "skipped_steps") for run in runs],
        "Rollbacks": [str(len(run.rollbacks)) for run in runs],
    }
    columns = {title: cells for title, cells in columns.items() if any(cell != _NOTHING for cell in cells)}
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


def phase_table(runs: Sequence[Run]) -> Table:
    rows: list[list[str | Run]] = []
    for run in runs:
        planned = {str(entry.get("name")): entry for entry in planned_phases(run.config)}
        steps = {phase.name: _span(phase.start + 1, phase.end) for phase in run.phases}
        for name in {**planned, **steps}:
            settings = flatten(planned.get(name, {}))
            settings.pop("name", None)
            lengths = {unit: settings.pop(unit, "null") for unit in ("steps", "tokens")}
            length = ", ".join(f"{amount} {unit}" for unit, amount in lengths.items() if amount != "null")
            overrides = "\n".join(f"{key}: {value}" for key, value in settings.items() if value != "{}")
            rows.append(
                [run, name, steps.get(name, "none logged"), length or _NOTHING, overrides or _NOTHING]
            )
    return Table(["Run", "Phase", "Steps", "Planned length", "Overrides"], rows)


def rollback_table(runs: Sequence[Run]) -> Table:
    rows: list[list[str | Run]] = []
    for run in runs:
        for rollback in run.rollbacks:
            steps = rollback.skipped_steps
            skipped = _span(steps[0], steps[-1]) if steps else _NOTHING
            rows.append([run, f"{rollback.step:,}", f"{rollback.back_to:,}", skipped, rollback.cause])
    return Table(["Run", "Diverged at step", "Went back to", "Skipped steps", "Cause"], rows)


def latest_table(runs: Sequence[Run], keys: Sequence[str]) -> Table:
    def cell(run: Run, key: str) -> str:
        if key not in run.curves:
            return _NOTHING
        return f"{_latest(run, key)} at step {run.curves[key].last_step[-1]:,.0f}"

    return Table(["Latest value", *runs], [[key, *(cell(run, key) for run in runs)] for key in keys])


def _latest(run: Run, key: str) -> str:
    return _number(run.curves[key].latest[-1]) if key in run.curves else _NOTHING


def _mean(run: Run, key: str) -> str:
    curve = run.curves.get(key)
    return _number(curve.total.sum() / curve.count.sum()) if curve and curve.count.any() else _NOTHING


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else format_number(value)


def _span(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"
