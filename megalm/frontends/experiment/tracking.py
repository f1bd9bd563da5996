"""Weights & Biases, where it is wanted. Without an account it logs offline."""

import importlib.util
import logging
import netrc
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.frontends.experiment.config import Layers
from megalm.frontends.experiment.settings import Settings
from megalm.runtime.extras import check_extra, import_extra
from megalm.training import Callback, Loop, StepResult, WandbMark, WandbWriter

_log = logging.getLogger(__name__)

_STEP = "train/global_step"


def tracker_key(key: str) -> str:
    if key.startswith("pred/"):
        return key
    group, _, rest = key.partition("_")
    return f"{group}/{rest}" if group in ("eval", "test", "pred") else f"train/{key.removeprefix('train_')}"


def is_tracked(settings: Settings) -> bool:
    if settings.global_vars.debug_mode:
        return False
    if settings.trainer.report_to is None:
        return bool(settings.project_name and importlib.util.find_spec("wandb"))
    if wanted := "wandb" in settings.trainer.report_to:
        check_extra("wandb", "trainer.report_to")
    return wanted


def _has_account() -> bool:
    with suppress(OSError, netrc.NetrcParseError):
        if any("wandb" in host for host in netrc.netrc(os.environ.get("NETRC")).hosts):
            return True
    return bool(os.environ.get("WANDB_API_KEY"))


def _log_row(run: Any, row: Mapping[str, Any]) -> None:
    values = {"learning_rate" if key == "lr" else key: value for key, value in row.items() if key != "step"}
    run.log({tracker_key(key): value for key, value in values.items()} | {_STEP: row["step"]})


class Tracker(Callback):
    """One run for each folder, begun when there is first something to log. Unless `active`, it does nothing.

    A thread does the sending, so no failure or hang of the service reaches a verb. In training it mirrors
    metrics.jsonl, and must follow the callbacks that record.
    """

    def __init__(self, active: bool, folder: Path, settings: Settings, layers: Layers) -> None:
        self._active, self._folder, self._settings = active, folder.absolute(), settings
        self._secrets, self._config = layers.secrets, layers.secrets.redact(layers.values)
        self._writer: WandbWriter | None = None

    def _open_run(self, mark: WandbMark) -> Any:
        own = self._settings.global_vars
        offline = own.force_offline or not (_has_account() or "WANDB_MODE" in os.environ)
        run = mark.open_run(
            self._config,
            "Log in, or set global_vars.force_offline.",
            project=self._settings.project_name,
            entity=own.wandb_entity,
            name=self._folder.name,
            reinit="create_new",
            mode="offline" if offline else None,
        )
        run.define_metric("*", step_metric=_STEP)
        return run

    def start(self, loop: Loop) -> None:
        self.finish()  # That of an attempt which ran out of memory.
        if self._active:
            self._writer = WandbWriter(self._folder, self._open_run, _log_row, after=loop.progress.step)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._writer is not None:
            self._writer.advance(loop.progress.step)

    def _submit(self, action: Callable[[Any], None]) -> None:
        if self._active:
            self._writer = self._writer or WandbWriter(self._folder, self._open_run, _log_row, after=None)
            self._writer.submit(action)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        row = {tracker_key(key): value for key, value in self._secrets.redact(values).items()}
        self._submit(lambda run: run.log(row | {_STEP: step}))

    def summarize(self, values: Mapping[str, Any]) -> None:
        summary = dict(values)
        self._submit(lambda run: run.summary.update(summary))

    def log_table(self, step: int, key: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """The column "diff" is HTML."""

        def send(run: Any) -> None:
            wandb = import_extra("wandb", "Tracking")
            cells = [
                [wandb.Html(v, data_is_not_path=True) if k == "diff" else v for k, v in row.items()]
                for row in rows
            ]
            run.log({tracker_key(key): wandb.Table(list(rows[0]), cells), _STEP: step})

        self._submit(send)

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.finish()
            self._writer = None
