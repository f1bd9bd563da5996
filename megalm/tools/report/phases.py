"""Where each phase of a run began and ended, from the rows' key `phase` and the config's list `phases`."""

from dataclasses import dataclass, replace
from typing import Any

from megalm.tools.curves import Row


@dataclass(frozen=True)
class Phase:
    """The steps after `start`, up to and including `end`."""

    name: str
    start: int
    end: int


class PhaseLog:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._first_steps: list[int] = []
        self._last_steps: list[int] = []

    def add(self, row: Row) -> None:
        name = row.get("phase")
        if not isinstance(name, str):
            return
        if self._names and self._names[-1] == name:
            self._last_steps[-1] = row["step"]
        else:
            self._names.append(name)
            self._first_steps.append(row["step"])
            self._last_steps.append(row["step"])

    def phases(self, config: dict[str, Any]) -> list[Phase]:
        """Return the phases that have a row.

        A border lies somewhere between two rows. It is exact if the config gives the lengths before it in steps,
        and is otherwise put at the earlier row.
        """
        planned = planned_phases(config)
        names = [entry.get("name") for entry in planned]
        phases: list[Phase] = []
        known_index, known_start = 0, 0
        for name, first, last in zip(self._names, self._first_steps, self._last_steps, strict=True):
            earliest = phases[-1].end if phases else 0
            start = earliest if phases else first - 1
            if name in names:
                index = names.index(name)
                length = _total_steps(planned[known_index:index])
                if length is not None and earliest <= known_start + length < first:
                    start = known_start + length
                known_index, known_start = index, start
            if phases:
                own_length = _total_steps(
                    [entry for entry in planned if entry.get("name") == phases[-1].name]
                )
                end = min(start, phases[-1].start + own_length) if own_length else start
                phases[-1] = replace(phases[-1], end=max(end, earliest))
            phases.append(Phase(name, start, last))
        return phases


def planned_phases(config: dict[str, Any]) -> list[dict[str, Any]]:
    entries = config.get("phases")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _total_steps(entries: list[dict[str, Any]]) -> int | None:
    """Return how many steps these phases last, or None if one of them is not measured in steps."""
    try:
        return sum(int(float(entry["steps"])) for entry in entries)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
