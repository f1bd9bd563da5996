"""How a run came to one step: from which checkpoint, under which jobs, and with which recorded losses."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import BaseModel

from megalm.checkpoint import CheckpointFolder, is_checkpoint, is_run, run_of
from megalm.config import TrainConfig
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors
from megalm.tools.curves import METRICS_FILE
from megalm.tools.replay.records import Divergence, Job, Row, governing, job_of, read_jobs, read_records
from megalm.training.run.folder import ROLLBACKS


class History(BaseModel):
    """The steps after `start`, up to `stop`. That is `step` or, if that was not logged, the next one that was."""

    step: int
    start: int
    stop: int
    checkpoint: str | None = None  # Without one, the replay begins as the run did.
    jobs: list[Job]
    skip_steps: list[int]
    rows: list[Row]
    divergence: str | None = None  # What ended the attempt that is replayed.


def read_history(run: Path, step: int, unusable: Collection[int] = ()) -> History:
    """Raise UserError if the run never ran `step`. The checkpoints of the `unusable` steps are left out."""
    with disk_errors(UserError, f"{run} cannot be read"):
        if not is_run(run):
            owner = run_of(run) if is_checkpoint(run) else None
            raise UserError(f"{run} is no run folder. Give {owner or 'the run.dir of `megalm train`'}.")
        rows = {row.step: row for row in read_records(run / METRICS_FILE, Row)}
        checkpoints = CheckpointFolder.of_run(run)
        saved = checkpoints.steps()
        jobs = read_jobs(run, min(rows, default=math.inf))
        divergences = list(read_records(run / ROLLBACKS, Divergence))
    reached = max([*rows, *saved, *(own.step for own in divergences), *(job.step for job in jobs)])

    put_back: set[int] = set()  # Steps that the attempt ran, although its job's guessed config skips them.
    if divergence := _divergence_at(step, divergences, jobs):
        # Only what precedes the later attempts is still that of the one that diverged.
        if jobs_so_far := _jobs_up_to(divergence, jobs):
            last_saved = last_row = min(
                (job.step for job in jobs[len(jobs_so_far) :]), default=divergence.step
            )
            jobs = jobs_so_far
        else:
            later = divergences[divergences.index(divergence) :]
            put_back = {skipped for own in later for skipped in own.skip_steps}
            last_saved = min((own.back_to for own in later if own.back_to is not None), default=step)
            last_row = min(put_back) - 1
        saved = [own for own in saved if own <= last_saved]
        rows = {own: row for own, row in rows.items() if own <= last_row}
        rows |= {row.step: row for row in divergence.rows}

    jobs = governing(jobs)
    _check_was_run(run, step, job_of(jobs, step), reached, put_back)
    usable = [own for own in saved if own < step and own not in unusable]
    start = max(usable, default=jobs[0].step)
    stop = min((own for own in rows if own >= step), default=step)
    return History(
        step=step,
        start=start,
        stop=stop,
        checkpoint=str(checkpoints.of_step(start)) if usable else None,
        jobs=[job_of(jobs, start + 1), *(job for job in jobs if start < job.step < stop)],
        skip_steps=[
            own
            for job in jobs
            for own in job.skip_steps - put_back
            if start < own <= stop and job_of(jobs, own) is job
        ],
        rows=[rows[own] for own in sorted(rows) if start < own <= stop],
        divergence=f"The run diverged at step {divergence.step:,}: {divergence.cause}."
        if divergence
        else None,
    )


def _jobs_up_to(divergence: Divergence, jobs: Sequence[Job]) -> list[Job]:
    """The jobs up to the one that diverged. There are none if the record does not name it."""
    ids = [job.job for job in jobs]
    return list(jobs[: ids.index(divergence.job) + 1]) if divergence.job and divergence.job in ids else []


def _divergence_at(step: int, divergences: Sequence[Divergence], jobs: Sequence[Job]) -> Divergence | None:
    """The last divergence that has left `step` out of the run, or that happened at `step` under today's config."""
    current = job_of(governing(jobs), step)
    for divergence in reversed(divergences):
        if step in divergence.skip_steps and step in current.skip_steps:
            return divergence
        jobs_so_far = _jobs_up_to(divergence, jobs) if divergence.step == step else []
        if jobs_so_far and jobs_so_far[-1].identity == current.identity:
            return divergence
    return None


def _check_was_run(run: Path, step: int, job: Job, reached: int, put_back: Collection[int]) -> None:
    if step <= job.step:
        parent = job.config.get("run", {}).get("resume_from")
        raise UserError(
            f"{run} began after step {job.step:,}."
            + (f" Step {step:,} belongs to the run of {parent}." if parent else "")
        )
    # A job that has crashed, or is still running, may be up to one interval ahead of its records.
    train, usual = job.config.get("train", {}), TrainConfig()
    interval = train.get("log_every", usual.log_every) or train.get("save_every", usual.save_every)
    if interval and step > reached + interval:
        raise UserError(f"{run} has reached only step {reached:,}, so it has no step {step:,} to replay.")
    if step in job.skip_steps and step not in put_back:
        raise UserError(f"Step {step:,} is in the train.skip_steps of {run}, so it never ran.")
