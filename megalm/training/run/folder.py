"""The run folder, which one job locks. Every host must see it, unless the checkpoints go to object storage."""

import json
import logging
import os
import shutil
import socket
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.tokenization import load_tokenizer
from megalm.checkpoint import CheckpointFolder, Lock
from megalm.config import WRITTEN_BY_A_RUN, Config, config_values, dump_config
from megalm.runtime.disks import Disks, find_disks
from megalm.runtime.environment import TAKES_OVER, host_timeout
from megalm.runtime.errors import UserError
from megalm.runtime.files import becomes_visible, disk_errors, replace_file
from megalm.runtime.world import World
from megalm.training import Diverged, read_metrics
from megalm.training.callbacks.trackers import as_plain_json
from megalm.training.run.auto_layout import describe_layout, reopened, uses_auto
from megalm.training.run.changes import run_identity, without_splits
from megalm.training.run.setup import Setup

_log = logging.getLogger(__name__)


JOB_HISTORY, ROLLBACKS = "job-history.jsonl", "rollbacks.jsonl"
_RUN_ID = ".run-id"
_KEPT_ROWS, _KEPT_KEYS = 1000, ("step", "loss", "grad_norm", "lr", "skipped")


def run_id(folder: Path) -> str | None:
    """A random name that a run folder keeps when it is moved or copied. None if no job has held the folder."""
    try:
        return (folder / _RUN_ID).read_text(encoding="ascii")
    except (FileNotFoundError, NotADirectoryError):
        return None


def _keep(path: Path) -> None:
    kept = path.rename(path.with_stem(f"{path.stem}.previous-{uuid.uuid4().hex[:6]}"))
    _log.warning("The run writes its own %s. The one that was there is now %s.", path, kept.name)


def _fingerprint(tokenizer: Path) -> str | None:
    try:
        return load_tokenizer(tokenizer.absolute()).fingerprint if tokenizer.is_dir() else None
    except DataError:
        return None


def _lasting(config: Config) -> Config:
    """Without the keys that apply to one job only."""
    lasting = config.replace("train", stop_at=None).replace("run", allow_changes=[])
    return lasting.replace("checkpoint", skip_loading=[])


class RunFolder:
    def __init__(self, whole: Config) -> None:
        self._whole, config = whole, whole.run
        self.path = Path(config.dir).expanduser()
        self.checkpoints = CheckpointFolder.of_run(self.path)
        self._timeout = config.lock_timeout
        if TAKES_OVER in os.environ:  # A lost host's ranks hold the lock until they notice the loss.
            self._timeout += 3 * host_timeout()
        self.lock = Lock(self.path / ".lock", f"the run folder {self.path}")
        self.disks = Disks(leads=False)  # Known while the folder is held.
        self._run_id = ""  # Known on rank 0, once it holds the folder.
        self._job_id = ""  # Known on rank 0, once the job has been recorded.

    def _writing(self) -> Any:
        return disk_errors(
            UserError, f"The run folder {self.path} cannot be written", "Fix that, or change run.dir."
        )

    @contextmanager
    def held(self, world: World) -> Iterator[None]:
        """Rank 0 takes the lock, and every rank shows that it can read and write here."""
        try:
            with world.taking_its_time():
                world.first(self._acquire)
            probe = self.checkpoints.path / world.first(
                self._writing()(lambda: self.checkpoints.new_staging().name)
            )
            try:
                self.disks = find_disks(world, probe, world.each(lambda: self._sees(probe, world.rank)))
                world.each(lambda: self._acquire() if self.disks.leads and world.rank else None)
            finally:
                if (world.rank == 0 or self.disks.leads) and not self.lock.is_lost():
                    self.checkpoints.sweep()
            yield
        finally:
            self.lock.release()

    def _acquire(self) -> None:
        for path in (self.path, self.checkpoints.path):
            if path.is_file():
                raise UserError(f"{path} is a file, where the run needs a folder. Change run.dir.")
        with self._writing():
            self.checkpoints.path.mkdir(parents=True, exist_ok=True)
            self.lock.acquire(self._timeout, announce_lease=True)
            stored_id = run_id(self.path)
            self._run_id = stored_id or uuid.uuid4().hex
            if not stored_id:
                replace_file(self.path / _RUN_ID, self._run_id)

    def _sees(self, probe: Path, rank: int) -> bool:
        if becomes_visible(probe):
            with self._writing():
                replace_file(probe / uuid.uuid4().hex, "probe")
            return True
        if self._whole.checkpoint.remote is None:
            raise UserError(
                f"Rank {rank} on {socket.gethostname()} does not see the run folder {self.path.absolute()} "
                "that rank 0 writes. Put run.dir on a file system that all hosts share, or set checkpoint.remote."
            )
        return False

    def take_run_id(self, stored_id: str) -> None:
        """Become the folder of a run that is stored elsewhere."""
        self._run_id = stored_id
        replace_file(self.path / _RUN_ID, stored_id)

    def restore(self, name: str, content: bytes) -> None:
        """Write one of the run's files from object storage. Another file of that name is kept."""
        if (path := self.path / name).exists() and not content.startswith(path.read_bytes()):
            if name == "config.yaml":
                return
            _keep(path)
        replace_file(path, content)

    def clear_later_steps(self, step: int, resumed: bool) -> None:
        """Free the names of the checkpoints that a job will write from `step` on. Every rank calls it."""
        if not self.disks.leads:
            return
        self.lock.check()
        with self._writing():
            for damaged in (later for later in self.checkpoints.steps() if later > step):
                _log.warning("The damaged checkpoint is kept as %s.", self.checkpoints.set_aside(damaged))
            if step == 0 and not resumed:
                shutil.rmtree(self.checkpoints.of_step(0), ignore_errors=True)

    def begin(self, setup: Setup, step: int, setting: dict[str, Any]) -> None:
        """Write the run's config and tokenizer, and record the job. Rank 0 calls it once all checks have passed."""
        self.lock.check()
        with self._writing():
            config, tokenizer = self.path / "config.yaml", self.path / "tokenizer"
            if config.exists() and not config.read_bytes().startswith(WRITTEN_BY_A_RUN.encode()):
                _keep(config)
            replace_file(config, self._config_text(setup))
            if _fingerprint(tokenizer) != setup.corpora.tokenizer.fingerprint:
                if tokenizer.exists():
                    _keep(tokenizer)
                setup.corpora.tokenizer.save(tokenizer)
            self._note_job(setup, step, setting)

    def _config_text(self, setup: Setup) -> str:
        """It keeps any `parallel: auto`, so that the next job chooses anew. A comment says what this one chose."""
        config, comment = self._recorded_config(setup), ""
        if uses_auto(self._whole):
            config = config if config.phases else _lasting(reopened(setup.config, self._whole))
            comment = f"# This job's layout: {describe_layout(setup.config)}\n"
        # Each phase fills in what the config leaves open for itself.
        return WRITTEN_BY_A_RUN + dump_config(config, stated_only=bool(config.phases)) + comment

    def _recorded_config(self, setup: Setup) -> Config:
        if not self._whole.phases:
            return _lasting(setup.config)
        whole = self._whole.replace("train", skip_steps=setup.config.train.skip_steps)
        return _lasting(whole.replace("run", resume_from=setup.config.run.resume_from))

    def complete_checkpoint(self, setup: Setup, staging: Path) -> None:
        setup.corpora.tokenizer.save(staging / "tokenizer")
        config = staging.parents[1] / "config.yaml"
        if not config.exists():  # The folder to which a job saves after it has lost its own.
            replace_file(config, self._config_text(setup))
            replace_file(config.with_name(_RUN_ID), self._run_id)  # So that it keeps its checkpoint.deploy.

    def note_rollback(self, diverged: Diverged, saved: int, skipped: list[int] | None) -> None:
        """Record a divergence after the checkpoint of step `saved`. Without `skipped` steps, the job gives up.

        The next attempt drops the later rows of metrics.jsonl, so the last of them are kept here for `megalm replay`.
        """
        metrics = self.path / "metrics.jsonl"
        logged = read_metrics(metrics) if metrics.exists() else ()
        rows = deque((row for row in logged if row["step"] > saved and "loss" in row), _KEPT_ROWS)
        if diverged.result is not None:
            rows.append(as_plain_json({"step": diverged.step, **vars(diverged.result)}))
        record: dict[str, Any] = {"step": diverged.step, "cause": diverged.cause}
        record |= {"last_checkpoint": saved} if skipped is None else {"back_to": saved, "skip_steps": skipped}
        kept = [{key: row[key] for key in _KEPT_KEYS if key in row} for row in rows]
        self._append(ROLLBACKS, record | {"job": self._job_id, "rows": kept})

    def was_saved_since(self, started: float) -> bool:
        """Whether the newest checkpoint is this job's own work, from before it was restarted or requeued.

        `started` is the time at which the job began. Slurm's requeueing resets that, but keeps the job's id.
        """
        history, newest = self.path / JOB_HISTORY, max(self.checkpoints.steps(), default=0)
        earlier = [job for job in (read_metrics(history) if history.exists() else ()) if job["step"] < newest]
        requeued = os.environ.get("SLURM_JOB_ID") if "SLURM_RESTART_COUNT" in os.environ else None
        return any(
            job.get("time", 0) >= started or (requeued and job.get("slurm_job") == requeued)
            for job in earlier
        )

    def _note_job(self, setup: Setup, step: int, setting: dict[str, Any]) -> None:
        """Record what runs the steps after `step`. A later job may change it, and its checkpoints may be pruned."""
        self._job_id, skipped = uuid.uuid4().hex[:12], setup.config.checkpoint.skip_loading
        if setup.segment is not None and 0 < step == setup.segment.schedule_start:  # The phases say so.
            skipped = [section for section in skipped if section != "schedule"]
        record = {
            "step": step,
            "job": self._job_id,
            "time": time.time(),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "setting": setting,
            "layout": describe_layout(setup.config),
            "recompute": setup.config.train.recompute,
            "identity": f"{run_identity(setup.config, setup.corpora)}/{setup.steps}",
            "skip_loading": skipped,
            "data": without_splits(setup.corpora.identity()),
            "config": config_values(self._recorded_config(setup), stated_only=bool(self._whole.phases)),
        }
        self._append(JOB_HISTORY, record)

    def _append(self, name: str, record: dict[str, Any]) -> None:
        with (self.path / name).open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            is_cut_off = file.read(1) not in (b"", b"\n")  # By a kill. That line must not spoil this one.
            file.write(b"\n" * is_cut_off + json.dumps(record).encode() + b"\n")
