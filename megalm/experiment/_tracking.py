"""Weights & Biases, where it is wanted. Without an account it logs offline."""

import importlib.util
import logging
import netrc
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.engine import Callback
from megalm.errors import UserError
from megalm.experiment._folder import read_json, write_json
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
        wandb, own, mark = (
            import_extra("wandb", "Tracking"),
            self._settings.global_vars,
            self._folder / "wandb.json",
        )
        name = read_json(mark).get("id") or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        write_json(mark, {"id": name})
        try:
            self._run = wandb.init(
                project=self._settings.project_name,
                entity=own.wandb_entity,
                name=self._folder.name,
                id=name,
                resume="allow",
                reinit="create_new",
                dir=os.environ.get("WANDB_DIR", self._folder),
                mode="offline"
                if own.force_offline or not (_has_account() or "WANDB_MODE" in os.environ)
                else None,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases cannot start: {error}"
                + " Set global_vars.force_offline." * isinstance(error, wandb.CommError)
            ) from None
        self._run.config.update(self._config, allow_val_change=True)
        self._run.define_metric("*", step_metric=_STEP)
        return self._run

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self._active:
            self._started().log({tracker_key(key): value for key, value in values.items()} | {_STEP: step})

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self.log(
            row["step"],
            {"learning_rate" if key == "lr" else key: v for key, v in row.items() if key != "step"},
        )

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
