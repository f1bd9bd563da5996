"""How a run came to one step: from which checkpoint, under which jobs, and with which recorded losses."""

import logging
import math
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import BaseModel

from megalm.checkpoint import Checkpoint, CheckpointFolder, DamagedCheckpoint, is_checkpoint, is_run, run_of
from megalm.runtime.errors import UserError
from megalm.tools.curves import METRICS_FILE
from megalm.tools.replay.records import Divergence, Job, Row, governing, read_jobs, read_records
from megalm.training.run.folder import ROLLBACKS

_log = logging.getLogger(__name__)

_USUAL_ROWS = 20


class History(BaseModel):
    """The steps after `start`, up to `stop`. That is `step` or, if that was not logged, the next one that was."""

    step: int
    start: int
    stop: int
    checkpoint: str | None = None  # Without one, the replay begins as the run did.
    jobs: list[Job]
    skip_steps: list[int]
    rows: list[Row]
    rows_before: list[Row]  # The last few before `step`, which may lie before `start`.
    divergence: str | None = None  # What ended the attempt that is replayed.

    def job_of(self, step: int) -> Job:
        return _job_of(self.jobs, step)


def _job_of(jobs: Sequence[Job], step: int) -> Job:
    return next((job for job in reversed(jobs) if job.step < step), jobs[0])


def read_history(run: Path, step: int, damaged: Collection[str] = ()) -> History:
    """Raise UserError if the run never ran `step`. The checkpoints at the paths `damaged` are not used."""
    if not is_run(run):
        owner = run_of(run) if is_checkpoint(run) else None
        raise UserError(f"{run} is no run folder. Give {owner or 'the run.dir of `megalm train`'}.")
    rows = {row.step: row for row in read_records(run / METRICS_FILE, Row)}
    saved = CheckpointFolder.of_run(run).steps()
    jobs = read_jobs(run, min(rows, default=math.inf))
    divergences = list(read_records(run / ROLLBACKS, Divergence))
    reached = max([*rows, *saved, *(own.step for own in divergences), *(job.step for job in jobs)])

    put_back: set[int] = set()
    if divergence := _divergence_at(step, divergences, jobs):
        # Only what precedes the later attempts is still that of the one that diverged.
        ids = [job.job for job in jobs]
        if divergence.job and divergence.job in ids:
            count = ids.index(divergence.job) + 1
            jobs, last_saved = jobs[:count], min((job.step for job in jobs[count:]), default=divergence.step)
            last_row = last_saved
        else:
            later = divergences[divergences.index(divergence) :]
            put_back = {skipped for own in later for skipped in own.skip_steps}
            last_saved = min((own.back_to for own in later if own.back_to is not None), default=step)
            last_row = min(put_back, default=divergence.step) - 1
        saved = [own for own in saved if own <= last_saved]
        rows = {own: row for own, row in rows.items() if own <= last_row}
        rows |= {row.step: row for row in divergence.rows}

    jobs = governing(jobs)
    _check_was_run(run, step, jobs, reached, put_back)
    checkpoint = _newest_intact(run, [own for own in saved if own < step], damaged)
    start = checkpoint.step if checkpoint else jobs[0].step
    stop = min((own for own in rows if own >= step), default=step)
    return History(
        step=step,
        start=start,
        stop=stop,
        checkpoint=str(checkpoint.path) if checkpoint else None,
        jobs=[_job_of(jobs, start + 1), *(job for job in jobs if start < job.step < stop)],
        skip_steps=[
            own
            for job in jobs
            for own in job.skip_steps - put_back
            if start < own <= stop and _job_of(jobs, own) is job
        ],
        rows=[rows[own] for own in sorted(rows) if start < own <= stop],
        rows_before=[rows[own] for own in sorted(own for own in rows if own < step)[-_USUAL_ROWS:]],
        divergence=divergence and f"The run diverged at step {divergence.step}: {divergence.cause}.",
    )


def _divergence_at(step: int, divergences: Sequence[Divergence], jobs: Sequence[Job]) -> Divergence | None:
    """The last divergence at `step`, or else the one whose rollback has left that step out of the run."""
    is_skipped = step in _job_of(governing(jobs), step).skip_steps
    candidates = [own for own in reversed(divergences) if own.step == step]
    candidates += [own for own in divergences if is_skipped and step in own.skip_steps]
    return next((own for own in candidates if not _is_of_an_earlier_run(own, jobs)), None)


def _is_of_an_earlier_run(divergence: Divergence, jobs: Sequence[Job]) -> bool:
    """Whether the folder has since been used for a run from the beginning with another config."""
    own = next((job for job in jobs if job.job and job.job == divergence.job), None)
    first = governing(jobs)[0]
    if own is None or jobs.index(first) <= jobs.index(own):
        return False
    began_as = governing(jobs[: jobs.index(own) + 1])[0]
    return first.identity != began_as.identity


def _check_was_run(
    run: Path, step: int, jobs: Sequence[Job], reached: int, put_back: Collection[int]
) -> None:
    job = _job_of(jobs, step)
    if step <= job.step:
        parent = job.config.get("run", {}).get("resume_from")
        raise UserError(
            f"{run} began after step {job.step:,}."
            + (f" Step {step:,} belongs to the run of {parent}." if parent else "")
        )
    # A job that has crashed, or is still running, may be up to one interval ahead of its records.
    train = job.config.get("train", {})
    interval = int(train.get("log_every", 1)) or int(train.get("save_every", 1000))
    if interval and step > reached + interval:
        raise UserError(f"{run} has reached only step {reached:,}, so it has no step {step:,} to replay.")
    if step in job.skip_steps and step not in put_back:
        raise UserError(f"Step {step:,} is in the train.skip_steps of {run}, so it never ran.")


def _newest_intact(run: Path, steps: Sequence[int], damaged: Collection[str]) -> Checkpoint | None:
    """This checks the sizes of the files. The job that loads them checks their content."""
    for path in map(CheckpointFolder.of_run(run).of_step, reversed(steps)):
        if str(path) in damaged:
            continue
        try:
            checkpoint = Checkpoint(path)
            for part in filter(None, (checkpoint, checkpoint.frozen)):
                part.check_files(part.manifest.files, read_tensors=False)
            return checkpoint
        except DamagedCheckpoint as damage:
            if path.exists():  # Or a live run has just pruned it.
                _log.warning("Skipping the damaged checkpoint %s: %s.", path, damage.cause)
    return None
