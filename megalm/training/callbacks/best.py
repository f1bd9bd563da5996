"""Tracking one validation metric, to save each new best checkpoint and to stop early."""

import logging
from collections.abc import Mapping
from typing import Any

from megalm.config import CheckpointConfig
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult

_log = logging.getLogger(__name__)


class Best(Callback):
    """Marks each new best validation, and stops after `patience` others, unless that is 0. It must precede `Save`."""

    def __init__(self, config: CheckpointConfig, patience: int, key: str = "train.patience") -> None:
        self._config, self._patience, self._key = config, patience, key
        self._metric = config.best_by or "valid_loss"
        self._best: dict[str, Any] = {}
        self._since = 0

    def start(self, loop: Loop) -> None:
        self._end_if_stale(loop)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        now, best = self._config.badness(loop.step_metrics), self._config.badness(self._best)
        loop.new_best = now is not None and (best is None or now < best)
        if loop.new_best:
            self._best, self._since = {key: loop.step_metrics[key] for key in ("step", self._metric)}, 0
        elif now is not None:
            self._since += 1
            self._end_if_stale(loop)

    def _end_if_stale(self, loop: Loop) -> None:
        if 0 < self._patience <= self._since:
            _log.info(
                "%s was best at step %d, %d validation(s) ago, so the run ends. To go on, raise %s.",
                self._metric,
                self._best["step"],
                self._since,
                self._key,
            )
            loop.end_early()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "since": self._since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._metric in state["best"]:
            self._best, self._since = state["best"], state["since"]
