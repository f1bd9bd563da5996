"""Weights & Biases, where it is wanted. Without an account it logs offline."""

import importlib.util
import logging
import netrc
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.engine import Callback, Loop, WandbMark
from megalm.experiment._settings import Settings
from megalm.extras import check_extra, import_extra

_log = logging.getLogger(__name__)

_STEP = "train/global_step"


def tracker_key(key: str) -> str:
    if "/" in key and key.startswith("pred/"):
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


class Tracker(Callback):
    """One run for each folder, begun when there is first something to log. Unless `active`, it does nothing."""

    def __init__(self, active: bool, folder: Path, settings: Settings, config: Mapping[str, Any]) -> None:
        self._active, self._folder, self._settings, self._config = active, folder.absolute(), settings, config
        self._run: Any = None

    def _started(self) -> Any:
        if self._run is not None:
            return self._run
        own, self._mark = self._settings.global_vars, WandbMark(self._folder)
        offline = own.force_offline or not (_has_account() or "WANDB_MODE" in os.environ)
        self._run = self._mark.open_run(
            self._config,
            "Log in, or set global_vars.force_offline.",
            project=self._settings.project_name,
            entity=own.wandb_entity,
            name=self._folder.name,
            reinit="create_new",
            mode="offline" if offline else None,
        )
        self._run.define_metric("*", step_metric=_STEP)
        return self._run

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self._active:
            self._started().log({tracker_key(key): value for key, value in values.items()} | {_STEP: step})

    def start(self, loop: Loop) -> None:
        self._sent_before = WandbMark(self._folder).step if loop.progress.step else 0

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        if self._active and row["step"] > self._sent_before:
            values = {"learning_rate" if key == "lr" else key: v for key, v in row.items() if key != "step"}
            self.log(row["step"], values)
            self._mark.note(row["step"])

    def summarize(self, values: Mapping[str, Any]) -> None:
        if self._active:
            self._started().summary.update(dict(values))

    def log_table(self, step: int, key: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """The column "diff" is HTML."""
        if self._active:
            wandb = import_extra("wandb", "Tracking")
            cells = [
                [wandb.Html(v, data_is_not_path=True) if k == "diff" else v for k, v in row.items()]
                for row in rows
            ]
            self.log(step, {key: wandb.Table(list(rows[0]), cells)})

    def finish(self) -> None:
        if self._run is not None:
            self._run.finish()
            self._run = None
