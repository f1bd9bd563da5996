"""How the configs of runs differ, key by key."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megalm.tools.report.runs import Run


@dataclass(frozen=True)
class Differences:
    """Each mapping has, for a key, its value in each of the `runs` that have a config. None is for a missing key."""

    runs: list[Run]
    changed: dict[str, list[str | None]]
    # Keys that some configs lack and the others agree on. Between versions of megalm there are dozens.
    missing: dict[str, list[str | None]]


def config_differences(runs: Sequence[Run]) -> Differences:
    differences = Differences([run for run in runs if run.config], {}, {})
    configs = [flatten(run.config) for run in differences.runs]
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key) for config in configs]
        # An entry that only some lists have, such as a phase or a data source, is a choice of the user's.
        if len(set(values) - {None}) > 1 or (None in values and "[" in key):
            differences.changed[key] = values
        elif None in values:
            differences.missing[key] = values
    return differences


def flatten(value: Any, key: str = "") -> dict[str, str]:
    """Map keys such as `optim.lr` and `phases[1].steps` to their values. A list of scalars is one value."""
    if isinstance(value, dict) and value:
        children = {f"{key}.{name}" if key else name: child for name, child in value.items()}
    elif isinstance(value, list) and any(isinstance(child, dict) for child in value):
        children = {f"{key}[{index}]": child for index, child in enumerate(value)}
    else:
        return {key: _as_text(value)} if key else {}
    return {leaf: text for name, child in children.items() for leaf, text in flatten(child, name).items()}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return "null" if value is None else str(value)
