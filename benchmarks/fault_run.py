"""One run of the fault campaign: its jobs are killed one after another, and it must end as an unbroken run does."""

import itertools
import json
import os
import random
import select
import shutil
import signal
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fault_marks
from fault_ledger import Bucket, Fault, Ledger, intact_on_disk

from megalm.config import Config, dump_config
from tests.jobs import MEGALM, Job, is_alive
from tests.runs import rows, tensors

_PATIENCE_SECONDS = 180
_STEPS_AFTER_THE_LAST_KILL = 4
_CHANCE_OF_LOSING_THE_DISK = 0.3
_COMPARED_METRICS = ("step", "phase", "tokens", "lr", "loss", "grad_norm", "loss_scale", "valid_loss")
_COMPARED_SECTIONS = ("model", "optimizer", "task", "ema")

# How long each activity has taken, in all runs of this process. A kill lands at a random share of the median.
_durations: defaultdict[str, list[float]] = defaultdict(list)
_FIRST_GUESS_SECONDS = 0.02


class KilledRun:
    """A run of `config` in `folder`. `counts` says what the kills have hit."""

    def __init__(self, folder: Path, config: Config, ranks: int, bucket: Bucket | None) -> None:
        self.kills = 0
        self.counts: Counter[str] = Counter()
        self._folder, self._run, self._ranks, self._bucket = folder, folder / "run", ranks, bucket
        self._random = random.Random(config.run.seed)
        (folder / "config.yaml").write_text(dump_config(config, stated_only=True))
        self._borders = list(itertools.accumulate(phase.steps for phase in config.phases[:-1]))
        rules = config.checkpoint
        self._disk, self._store = (
            Ledger(place, rules.keep_last, lambda step: step % rules.keep_every == 0 or step in self._borders)
            for place in ("the disk", "the store")
        )
        os.mkfifo(folder / "marks")
        self._marks = os.open(folder / "marks", os.O_RDWR)  # So that it never reaches its end.
        self._under_way: dict[str, float] = {}  # When each began.
        self._begun: Counter[str] = Counter()

    def close(self) -> None:
        os.close(self._marks)

    @property
    def _newest(self) -> int:
        return max(self._disk.newest, self._store.newest)

    def kill_once(self) -> None:
        """Start a job, kill it at a random moment of a random activity, and check what is left."""
        activity = self._random.choice(self._activities())
        occurrence = self._random.randint(
            1, {"step": 6, "save": 2, "pruning": 2, "remote commit": 2}.get(activity, 1)
        )
        with self._start() as job:
            self._follow(job, lambda: self._begun[activity] >= occurrence)
            typical = statistics.median(_durations[activity][-9:] or [_FIRST_GUESS_SECONDS])
            time.sleep(self._random.uniform(0, typical))
            self._kill(job)
        self._read_marks(0)
        self.counts.update(f"cut short: {activity}" for activity in self._under_way)
        self.counts["left a save half written"] += any(self._run.glob("checkpoints/.staging-*/*"))
        self.counts["left a checkpoint half deleted"] += any(self._run.glob("checkpoints/.deleting-*/*"))
        self._check_checkpoints()
        if self._bucket and self._random.random() < _CHANCE_OF_LOSING_THE_DISK and self._run.exists():
            shutil.rmtree(self._run)
            self._disk.committed.clear()
            self.counts["also lost the disk"] += 1

    def _activities(self) -> list[str]:
        """Return those that the next job will come to. One that is listed twice is hit twice as often."""
        activities = ["start-up", "step", "save", "save"]
        if self._newest:
            activities += ["resume", "pruning"]
        if self._newest < max(self._borders, default=0):
            activities += ["phase border"] * 2
        if self._bucket:
            activities += ["fetch", "upload", "upload", "remote commit", "remote pruning"]
        return activities

    def _start(self, *overrides: str, is_marked: bool = True) -> Job:
        command = [
            *MEGALM,
            "train",
            "config.yaml",
            f"--nproc={self._ranks}",
            f"--import={fault_marks.__file__}",
        ]
        env = {fault_marks.PIPE: str(self._folder / "marks") if is_marked else None}
        self._under_way, self._begun = {"start-up": time.monotonic()}, Counter(["start-up"])
        # The campaign's own Popen forks, so the tests' fork server is not needed.
        job = Job(self._folder, *command, *overrides, cwd=self._folder, env=env, fork=False)
        # Under this policy the ranks do not pre-empt each other, and the campaign wakes on time.
        os.sched_setscheduler(job.process.pid, os.SCHED_BATCH, os.sched_param(0))
        return job

    def _follow(self, job: Job, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            has_ended = job.process.poll() is not None
            if until():
                return
            if has_ended or time.monotonic() > deadline:
                raise Fault(f"The job {'ended by itself' if has_ended else 'hangs'}.\n{job.log[-3000:]}")
            self._read_marks(0.02)

    def _read_marks(self, seconds: float) -> None:
        if not select.select([self._marks], [], [], seconds)[0]:
            return
        for kind, subject, when in map(json.loads, os.read(self._marks, 1 << 20).splitlines()):
            if kind == "begin":
                self._under_way[subject] = when
                self._begun[subject] += 1
            elif kind == "end" and subject in self._under_way:
                _durations[subject].append(when - self._under_way.pop(subject))
            elif kind == "trains from" and subject != self._newest:
                raise Fault(f"The job went on from step {subject}, but step {self._newest} was committed.")
            elif kind in ("on disk", "in store"):
                (self._disk if kind == "on disk" else self._store).committed.add(subject)

    def _kill(self, job: Job) -> None:
        ranks, launcher = job.ranks(), job.process.pid
        victims = {"the launcher": [launcher]}
        if len(ranks) == self._ranks:
            other = self._random.randrange(1, self._ranks)
            victims |= {
                "rank 0": [ranks[0]],
                "another rank": [ranks[other]],
                "all processes": [*ranks.values(), launcher],
            }
        victim = self._random.choice(list(victims))
        if job.process.poll() is not None:
            raise Fault(f"The job ended by itself.\n{job.log[-3000:]}")
        for pid in victims[victim]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.kills += 1
        self.counts[f"killed {victim}"] += 1
        self._follow(job, lambda: job.process.poll() is not None)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(map(is_alive, ranks.values())):
            if time.monotonic() > deadline:
                raise Fault("A rank has outlived its launcher.")
            self._read_marks(0.005)
        if launcher not in victims[victim]:
            messages = [line for line in job.log.splitlines() if line.startswith("megalm: ")]
            blame = f"megalm: Rank {0 if victim == 'rank 0' else other} "
            if job.process.poll() != 1 or len(messages) != 1 or not messages[0].startswith(blame):
                raise Fault(
                    f"The job did not end with status 1 and one message about {victim}.\n{job.log[-3000:]}"
                )

    def _check_checkpoints(self) -> None:
        self._disk.check(intact_on_disk(self._run))
        if self._bucket:
            self._store.check(self._bucket.intact_steps())

    def finish(self) -> int:
        """Let a last job run, and compare the outcome with that of an unbroken run. Returns the number of steps."""
        last = self._newest + _STEPS_AFTER_THE_LAST_KILL
        self._run_to(last)
        self._check_checkpoints()
        if self._disk.newest != last or (self._bucket and self._store.newest != last):
            raise Fault(f"The last job did not commit step {last}.")
        without_saves = ["train.save_every=1000000", "checkpoint.keep_every=0", "checkpoint.remote=null"]
        self._run_to(last, "run.dir=unbroken", *without_saves, is_marked=False)
        killed, unbroken = _outcome(self._run), _outcome(self._folder / "unbroken")
        if different := sorted(name for name in killed | unbroken if killed.get(name) != unbroken.get(name)):
            raise Fault(f"These differ from the unbroken run's: {different[:10]}")
        return last

    def _run_to(self, step: int, *overrides: str, is_marked: bool = True) -> None:
        with self._start(f"train.stop_at={step}", *overrides, is_marked=is_marked) as job:
            self._follow(job, lambda: job.process.poll() is not None)
            if job.wait():
                raise Fault(f"A job that was not killed has failed.\n{job.log[-3000:]}")
        self._read_marks(0)


def _outcome(run: Path) -> dict[str, Any]:
    """Return the bytes of each tensor of a run's last checkpoint, and its metrics."""
    outcome: dict[str, Any] = {
        f"{section}/{name}": tensor.numpy().tobytes()
        for section in _COMPARED_SECTIONS
        for name, tensor in tensors(run, section).items()
    }
    return outcome | {key: [row.get(key) for row in rows(run)] for key in _COMPARED_METRICS}
