"""What a report reads from a run folder: the metrics, the rollbacks and the config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megalm.config import YamlDocument
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors
from megalm.tools.curves import METRICS_FILE, Curve, metrics_file, read_curves
from megalm.tools.report.phases import Phase, PhaseLog
from megalm.training import read_metrics

MAX_POINTS = 512


@dataclass(frozen=True)
class Rollback:
    step: int
    back_to: int
    cause: str
    skipped_steps: list[int]


@dataclass(frozen=True)
class Run:
    index: int
    name: str
    curves: dict[str, Curve]
    phases: list[Phase]
    rollbacks: list[Rollback]
    config: dict[str, Any]  # Plain YAML, in which every scalar is text.
    config_text: str
    by_tokens: bool

    @property
    def first_step(self) -> int:
        return int(min(curve.first_step[0] for curve in self.curves.values()))

    @property
    def last_step(self) -> int:
        return int(max(curve.last_step[-1] for curve in self.curves.values()))

    def x(self, steps: Any) -> np.ndarray:
        """Return where steps lie on the x axis, which counts steps or tokens."""
        if not self.by_tokens:
            return np.asarray(steps, dtype=float)
        tokens = self.curves["tokens"]
        tokens = tokens[tokens.count > 0]
        return np.interp(steps, np.append(0, tokens.last_step), np.append(0, tokens.high))


def read_run(path: Path, index: int, by_tokens: bool) -> Run:
    file = metrics_file(path)
    # Another file, such as metrics.previous.jsonl, is not of the run that the rest of the folder describes.
    is_current = file.name == METRICS_FILE
    config_text, config = _read_config(file.with_name("config.yaml")) if is_current else ("", {})
    phase_log = PhaseLog()
    curves = read_curves(file, MAX_POINTS, phase_log.add)
    if by_tokens and "tokens" not in curves:
        raise UserError(f"{file} does not count tokens. Leave out --by-tokens.")
    rollbacks = _read_rollbacks(file.with_name("rollbacks.jsonl")) if is_current else []
    return Run(index, str(path), curves, phase_log.phases(config), rollbacks, config, config_text, by_tokens)


def _read_config(file: Path) -> tuple[str, dict[str, Any]]:
    """The config is not validated, so it may be that of any version, and nothing that it names is imported."""
    with disk_errors(UserError, f"{file} cannot be read"):
        text = file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
    config = YamlDocument(text, str(file)).value or {}
    if not isinstance(config, dict):
        raise UserError(f"{file} must hold a mapping of sections. Restore it, or move it away.")
    return text, config


def _read_rollbacks(file: Path) -> list[Rollback]:
    with disk_errors(UserError, f"{file} cannot be read"):
        rows = list(read_metrics(file)) if file.exists() else []
    return [
        Rollback(row["step"], row["back_to"], str(row.get("cause", "")), row.get("skip_steps") or [])
        for row in rows
        if isinstance(row.get("back_to"), int)
    ]
