"""Metrics in Weights & Biases."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalm.config import WandbConfig
from megalm.training.callbacks.wandb_mark import WandbMark
from megalm.training.callbacks.wandb_writer import Row, WandbWriter
from megalm.training.loop import Callback, Loop
from megalm.training.step import StepResult


def _log_row(run: Any, row: Row) -> None:
    run.log(row, step=row["step"], commit=True)


class WeightsAndBiases(Callback):
    """Copies the metrics.jsonl of `folder` to W&B. It must come after the callbacks that record metrics."""

    def __init__(self, folder: Path, config: WandbConfig, settings: Mapping[str, Any], identity: str) -> None:
        self._folder = folder.absolute()
        self._config = config
        self._settings = settings
        self._identity = identity

    def start(self, loop: Loop) -> None:
        self._world = loop.world
        self._writer = WandbWriter(
            self._folder, self._open_run, _log_row, after=loop.progress.step, identity=self._identity
        )

    def _open_run(self, mark: WandbMark) -> Any:
        name = self._config.name or os.environ.get("WANDB_NAME", self._folder.name)
        options = self._config.model_dump() | {"name": name}
        run = mark.open_run(self._settings, "Log in, or set WANDB_MODE=offline.", **options)
        if not run.offline:  # The server knows best what has reached it.
            mark.step = run.step - 1
        return run

    def after_step(self, loop: Loop, result: StepResult) -> None:
        self._writer.advance(loop.progress.step)

    def close(self) -> None:
        with self._world.taking_its_time():
            self._writer.finish()
