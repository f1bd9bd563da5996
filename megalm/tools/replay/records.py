"""Reading what a run folder has recorded: its jobs, its losses and its divergences. Nothing here takes a lock."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError, field_validator, model_validator

from megalm.checkpoint import Checkpoint, CheckpointFolder
from megalm.config import WRITTEN_BY_A_RUN, load_config, stored_config
from megalm.runtime.errors import UserError
from megalm.training import read_metrics
from megalm.training.run.changes import without_splits
from megalm.training.run.folder import JOB_HISTORY

_Record = TypeVar("_Record", bound=BaseModel)

_LOSS_IN_A_CAUSE = re.compile(r"the loss (?:is|spiked to) (nan|-?inf|-?\d+\.\d+)")


class Row(BaseModel):
    """A step's loss and gradient norm. The norm is None if it was not recorded, and NaN if it was not finite."""

    step: int
    loss: float
    grad_norm: float | None = None
    lr: float | None = None
    skipped: str | None = None
    rounding: float = 0.0  # How far the true loss may lie from `loss`.

    @field_validator("loss", "grad_norm", mode="before")
    @classmethod
    def _null_is_not_finite(cls, value: Any) -> Any:
        return math.nan if value is None else value

    @model_validator(mode="after")
    def _overflow_has_no_norm(self) -> Self:
        if self.skipped == "overflow":  # The backends report different numbers for it.
            self.grad_norm = math.nan
        return self


class Job(BaseModel):
    """A row of job-history.jsonl: what ran the steps after `step`. One without an id was guessed from checkpoints."""

    step: int
    job: str = ""
    time: float = math.inf
    setting: dict[str, Any] = {}
    recompute: bool | str = False
    identity: str = ""
    skip_loading: list[str] = []
    data: dict[str, Any] | None = None
    config: dict[str, Any]

    @field_validator("config")
    @classmethod
    def _has_sections(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not all(isinstance(keys, dict) for name, keys in config.items() if name != "phases"):
            raise ValueError("A section is no mapping")
        return config

    @property
    def skip_steps(self) -> set[int]:
        return set(self.config.get("train", {}).get("skip_steps", ()))

    @property
    def precision(self) -> str:
        name: str = self.setting.get("precision") or self.config.get("train", {}).get("precision", "fp32")
        return "bf16" if name == "auto" else name


class Divergence(BaseModel):
    """A row of rollbacks.jsonl. Release 0.1.0 wrote neither `job` nor `rows`, and has the loss only in `cause`."""

    step: int
    cause: str
    back_to: int | None = None
    skip_steps: list[int] = []
    job: str = ""
    rows: list[Row] = []

    @model_validator(mode="after")
    def _read_the_cause(self) -> Self:
        if not self.rows and (found := _LOSS_IN_A_CAUSE.match(self.cause)):
            self.rows = [Row(step=self.step, loss=float(found[1]), rounding=5e-5)]
        return self


def read_records(path: Path, kind: type[_Record]) -> Iterator[_Record]:
    """The rows of a file that are of this kind. A row that a live job is still writing is left out."""
    for row in read_metrics(path) if path.exists() else ():
        with suppress(ValidationError):
            yield kind.model_validate(row)


def read_jobs(run: Path, first_logged_step: float) -> list[Job]:
    """The run's jobs in the order in which they began, after guesses at those that left no record."""
    path = run / JOB_HISTORY
    try:  # A job that was passed over would leave its steps to the config of another.
        jobs = [Job.model_validate(row) for row in (read_metrics(path) if path.exists() else ())]
    except ValidationError:
        raise UserError(f"{path} has a row that no job wrote. Remove that row.") from None
    if jobs and jobs[0].step < first_logged_step:
        return jobs
    return [job for job in _guess_jobs(run) if not jobs or job.step < jobs[0].step] + jobs


def governing(jobs: Sequence[Job]) -> list[Job]:
    """The jobs whose steps still count. Each replaces whatever the earlier ones did after its own start."""
    kept: list[Job] = []
    for job in jobs:
        while kept and kept[-1].step >= job.step:
            kept.pop()
        kept.append(job)
    return kept


def job_of(jobs: Sequence[Job], step: int) -> Job:
    """Which of these governing jobs ran `step`."""
    return next((job for job in reversed(jobs) if job.step < step), jobs[0])


def _guess_jobs(run: Path) -> Iterator[Job]:
    """Take each checkpoint's config for the steps since the one before, and config.yaml for those after the last."""
    latest, folder, start = _read_config(run), CheckpointFolder.of_run(run), 0
    facts: dict[str, Any] = {}
    for step in () if latest.get("phases") else folder.steps():  # A checkpoint has the config of one phase.
        with suppress(UserError):  # It is damaged, or has just been pruned.
            manifest = Checkpoint(folder.of_step(step)).manifest
            config, layout = stored_config(manifest.config), manifest.state["layout"]
            ranks = math.prod(layout.get(axis, 1) for axis in ("tensor", "data", "pipeline", "context"))
            setting = {"ranks": ranks, "parallel": config.parallel.model_dump(), "device": layout["device"]}
            facts = {"setting": setting, "data": without_splits(manifest.state["data"])}
            yield Job(step=start, config=config.model_dump(mode="json"), **facts)
            start = step
    yield Job(step=start, config=latest, **facts)


def _read_config(run: Path) -> dict[str, Any]:
    path = run / "config.yaml"
    if not (path.is_file() and path.read_bytes().startswith(WRITTEN_BY_A_RUN.encode())):
        raise UserError(
            f"{run} has no config.yaml that a run wrote. Give the run.dir of `megalm train`, once it has begun."
        )
    stated = load_config(run.absolute()).model_dump(mode="json", exclude_unset=True)
    return stated if stated.get("phases") else stored_config(stated).model_dump(mode="json")
