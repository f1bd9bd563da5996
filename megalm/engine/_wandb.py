"""Metrics in Weights & Biases."""

import json
import math
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.config import WandbConfig
from megalm.engine._loop import Callback, Loop
from megalm.engine._step import StepResult
from megalm.errors import UserError
from megalm.extras import import_extra


class WeightsAndBiases(Callback):
    """One run for each run folder. It cannot drop rows, so a step that a resume repeats is not sent again.

    It must follow the callbacks that record. A folder that starts anew under another `identity` gets a new run.
    """

    def __init__(self, folder: Path, config: WandbConfig, settings: Mapping[str, Any], identity: str) -> None:
        self._folder = folder.absolute()
        self._mark_path = self._folder / "wandb.json"
        self._config = config
        self._settings = settings
        self._mark: dict[str, Any] = {
            "id": os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12],
            "identity": identity,
            "step": 0,
        }

    def start(self, loop: Loop) -> None:
        wandb = import_extra("wandb", "wandb.project")
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._mark_path.read_text())
            if loop.progress.step or saved["identity"] == self._mark["identity"]:
                self._mark.update(id=str(saved["id"]), step=int(saved["step"]))
        self._note()
        try:
            self._run = wandb.init(
                **self._config.model_dump()
                | {"name": self._config.name or os.environ.get("WANDB_NAME", self._folder.name)},
                id=self._mark["id"],
                resume="allow",
                dir=os.environ.get("WANDB_DIR", self._folder),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases cannot start: {error} Log in, or set WANDB_MODE=offline."
            ) from None
        self._run.config.update(self._settings, allow_val_change=True)
        if not self._run.offline:  # The server knows better what reached it.
            self._mark["step"] = self._run.step - 1

    def after_step(self, loop: Loop, result: StepResult) -> None:
        step = loop.progress.step
        if loop.step_metrics and step > self._mark["step"]:
            numbers = {
                k: v for k, v in loop.step_metrics.items() if isinstance(v, int | float) and math.isfinite(v)
            }
            self._run.log(numbers, step=step, commit=True)
            self._mark["step"] = step
            self._note()

    def _note(self) -> None:
        partial = self._mark_path.with_suffix(".partial")
        partial.write_text(json.dumps(self._mark))
        partial.replace(self._mark_path)

    def close(self) -> None:
        self._run.finish()
