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
from megalm.files import replace_file


class WandbMark:
    """A folder's run: its `id`, and the last `step` that was sent. That service cannot drop rows.

    A folder whose mark has another `identity` gets a new run, unless the job has `resumed`.
    """

    def __init__(self, folder: Path, identity: str = "", *, resumed: bool = True) -> None:
        self._path, self._identity = folder.absolute() / "wandb.json", identity
        self.id, self.step = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12], 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._path.read_text())
            if resumed or saved["identity"] == identity:
                self.id, self.step = str(saved["id"]), int(saved.get("step", 0))

    def note(self, step: int) -> None:
        self.step = step
        facts = {"id": self.id, "identity": self._identity, "step": step}
        replace_file(self._path, json.dumps(facts), durable=False)

    def open_run(self, settings: Mapping[str, Any], if_unreachable: str, **options: Any) -> Any:
        """`options` are those of `wandb.init`."""
        wandb = import_extra("wandb", "Logging to Weights & Biases")
        self.note(self.step)
        try:
            run = wandb.init(
                id=self.id,
                resume="allow",
                dir=os.environ.get("WANDB_DIR", self._path.parent),
                settings=wandb.Settings(console="off", quiet=True),
                **options,
            )
        except wandb.Error as error:
            raise UserError(f"Weights & Biases cannot start: {error} {if_unreachable}") from None
        run.config.update(settings, allow_val_change=True)
        return run


class WeightsAndBiases(Callback):
    """A step that a resume repeats is not sent again. It must follow the callbacks that record."""

    def __init__(self, folder: Path, config: WandbConfig, settings: Mapping[str, Any], identity: str) -> None:
        self._folder, self._config, self._settings, self._identity = (
            folder.absolute(),
            config,
            settings,
            identity,
        )

    def start(self, loop: Loop) -> None:
        self._mark = WandbMark(self._folder, self._identity, resumed=loop.progress.step > 0)
        name = self._config.name or os.environ.get("WANDB_NAME", self._folder.name)
        options = self._config.model_dump() | {"name": name}
        self._run = self._mark.open_run(self._settings, "Log in, or set WANDB_MODE=offline.", **options)
        if not self._run.offline:  # The server knows better what reached it.
            self._mark.step = self._run.step - 1

    def after_step(self, loop: Loop, result: StepResult) -> None:
        step = loop.progress.step
        if loop.step_metrics and step > self._mark.step:
            numbers = {
                k: v for k, v in loop.step_metrics.items() if isinstance(v, int | float) and math.isfinite(v)
            }
            self._run.log(numbers, step=step, commit=True)
            self._mark.note(step)

    def close(self) -> None:
        self._run.finish()
