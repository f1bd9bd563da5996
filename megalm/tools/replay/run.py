"""A replay is an ordinary job in a scratch folder, whose one checkpoint is made of links to the run's files."""

import gc
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.checkpoint import FROZEN, Checkpoint, CheckpointFolder, DamagedCheckpoint
from megalm.config import Config, ParallelConfig
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import disk_errors
from megalm.runtime.hardware import default_device
from megalm.runtime.world import World
from megalm.tools.replay.configs import changes_rounding, check_overrides, is_inside, replay_configs
from megalm.tools.replay.explaining import Explanation
from megalm.tools.replay.history import History, read_history
from megalm.tools.replay.probe import Done, Probe
from megalm.tools.replay.records import Job, Row, governing, read_records
from megalm.tools.replay.verdict import (
    Comparison,
    Conditions,
    Verdict,
    compare,
    judge,
    noise_for_drift,
    other_causes,
)
from megalm.tools.verify import only_errors_from, scratch_folder
from megalm.training import Callback
from megalm.training.run import check_run, train
from megalm.training.run.folder import JOB_HISTORY

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    """What a replay has found. It is the same on all ranks."""

    run: Path
    history: History
    start: int
    recorded_on: str
    replayed_on: str
    rows: list[Row]
    comparisons: list[Comparison]
    verdict: Verdict
    explanation: Explanation


class _Pruned(UserError):
    pass


def check_replay(run: Path, step: int, overrides: Sequence[str], ranks: int) -> Config:
    """Raise the errors that need neither ranks nor data. Returns the config that the replay begins with."""
    check_overrides(overrides)
    configs = replay_configs(run, _read_history(run, step), overrides, ranks)
    for config in configs:
        if not config.phases:  # Checking phases would prepare the data of all of them.
            check_run(config, ranks, prepare=False)
    return configs[0]


def _read_history(run: Path, step: int, damaged: Sequence[str] = ()) -> History:
    with disk_errors(UserError, f"{run} cannot be read"):
        return read_history(run, step, damaged)


def replay(
    run: Path,
    step: int,
    overrides: Sequence[str] = (),
    world: World | None = None,
    *,
    samples: int = 5,
    callbacks: Sequence[Callback] = (),
    prepare: Callable[[Config], None] = lambda config: None,
) -> Replay:
    """Run `step` of a run again on torch.distributed's ranks, or in this process alone. Every rank must call it.

    The explanation has the text of the worst `samples`. `callbacks` are given to each job of the replay, and
    `prepare` is called with the first one's config before it starts.
    """
    check_overrides(overrides)
    with ExitStack() as stack:
        job = world or stack.enter_context(closing(World(default_device())))
        stack.enter_context(only_errors_from("megalm.checkpoint", "megalm.training"))
        damaged: list[str] = []
        while True:
            with (
                job.taking_its_time()
            ):  # Rank 0 alone reads the records, since a live run keeps changing them.
                read = job.first(lambda: _read_history(run, step, damaged).model_dump(exclude_none=True))
            history = History.model_validate(read)
            replayer = _Replayer(run, history, overrides, job, callbacks)
            prepare(replayer.configs[0])
            try:
                return replayer.replay(samples)
            except DamagedCheckpoint as damage:
                if history.checkpoint is None:  # It is that of the run from which this one branched.
                    raise
                _log.warning("Skipping the damaged checkpoint %s: %s.", history.checkpoint, damage.cause)
                damaged.append(history.checkpoint)


class _Replayer:
    def __init__(
        self,
        run: Path,
        history: History,
        overrides: Sequence[str],
        world: World,
        callbacks: Sequence[Callback],
    ) -> None:
        self._run, self._history, self._overrides = run, history, overrides
        self._world, self._callbacks = world, callbacks
        self.configs = world.each(lambda: replay_configs(run, history, overrides, world.size))

    def replay(self, samples: int) -> Replay:
        history, probe = self._history, Probe(self._history, samples=samples)
        origin = history.checkpoint or "the run's first weights"
        _log.info("Replaying steps %s to %s from %s.", f"{history.start + 1:,}", f"{history.stop:,}", origin)
        own_jobs = self._run_steps(probe)
        own = next(job for job in reversed(own_jobs) if job.step < history.step)
        config = probe.config
        conditions = self._conditions(own_jobs, config)
        comparisons = compare(history, probe.rows, conditions)

        second, doubts = None, []
        if (noise := noise_for_drift(comparisons, conditions)) is not None:
            doubts = list(other_causes(history, comparisons, conditions, config, own))
            _log.info("The replay differs from the record. Replaying again, to measure what rounding can do.")
            again = Probe(history, noise=noise)
            try:
                self._run_steps(again)
                second = again.rows
            except _Pruned:
                doubts.append("The run pruned the checkpoint before the drift of its precision was measured.")
        assert probe.explanation is not None and probe.start_step is not None
        return Replay(
            self._run,
            history,
            probe.start_step,
            _describe(history.job_of(history.step).setting),
            _describe(own.setting),
            list(probe.rows.values()),
            comparisons,
            judge(history, comparisons, second, doubts),
            probe.explanation,
        )

    def _conditions(self, own_jobs: Sequence[Job], config: Config) -> Conditions:
        history = self._history
        replayed = history.model_copy(update={"jobs": own_jobs})
        firsts = [max(job.step, history.start) + 1 for job in (*history.jobs, *own_jobs)]
        return Conditions(
            recorded_precisions=sorted({_precision(job) for job in history.jobs}),
            precisions=sorted({_precision(job) for job in own_jobs}),
            routes_tokens=bool(
                config.model.experts or config.model.adaptor_experts or config.model.is_wrapped
            ),
            same_setting=not changes_rounding(self._overrides)
            and all(_rounding(history.job_of(step)) == _rounding(replayed.job_of(step)) for step in firsts),
            is_deterministic=all(map(_is_deterministic, (*history.jobs, *own_jobs))),
        )

    def _run_steps(self, probe: Probe) -> list[Job]:
        """Run the history's steps, and return the records of the jobs that did so."""
        world, history = self._world, self._history
        gc.collect()  # An earlier replay's model may still hold the memory.
        with scratch_folder(self._scratch_parent(), world, "megalm-replay-") as folder:
            try:
                world.first(lambda: history.checkpoint and _link_checkpoint(Path(history.checkpoint), folder))
                with suppress(Done):
                    for config in self.configs:
                        callbacks = [*self._callbacks, probe]
                        placed = config.replace("run", dir=str(folder))
                        train(placed, world, callbacks=callbacks, console=False, look_ahead=False)
                    raise UserError(f"{self._run} ends before step {history.step:,}.")
            except (OSError, UserError, RunFailed) as error:
                self._blame_the_checkpoint(error, folder)
                raise
            jobs = world.first(lambda: [job.model_dump() for job in read_records(folder / JOB_HISTORY, Job)])
        return governing([Job.model_validate(job) for job in jobs])

    def _blame_the_checkpoint(self, error: Exception, folder: Path) -> None:
        """Raise an error that names the run's checkpoint, if the one about its links is due to that."""
        name = self._history.checkpoint
        if name is None or not (str(folder) in str(error) or name in str(error)):
            return
        if not os.path.exists(name):
            raise _Pruned(
                f"The run pruned {name} while the replay was reading it. A replay takes no lock, since it never "
                "writes to the run. Run it again to start from an older checkpoint, or replay a copy of the folder."
            ) from None
        checkpoint = Checkpoint(Path(name))
        with self._world.taking_its_time():
            for part in filter(None, (checkpoint, checkpoint.frozen)):
                part.check_files(part.manifest.files)

    def _scratch_parent(self) -> Path:
        """The temporary folder or, for several hosts, the working folder, which they are likelier to share."""
        hosts = set(self._world.gather(socket.gethostname()))
        parent = Path(tempfile.gettempdir()) if len(hosts) == 1 else Path.cwd()

        def check() -> None:
            if is_inside(parent, self._run):
                fix = "Set TMPDIR to another folder" if len(hosts) == 1 else "Start it from another folder"
                raise UserError(f"A replay keeps its own files in {parent}, which lies in the run. {fix}.")

        self._world.each(check)
        return parent


def _link_checkpoint(source: Path, folder: Path) -> None:
    """Locks, downloads and pruning then happen in `folder`, and can at most remove a link."""
    frozen = Checkpoint(source).frozen
    targets = {source: CheckpointFolder.of_run(folder).path}
    targets |= {frozen.path: folder / FROZEN} if frozen else {}
    with disk_errors(UserError, f"Links to {source} cannot be made in {folder}"):
        for original, parent in targets.items():
            (parent / original.name).mkdir(parents=True)
            for directory, _, files in os.walk(original):
                copy = parent / original.name / Path(directory).relative_to(original)
                copy.mkdir(exist_ok=True)
                for name in files:
                    (copy / name).symlink_to(Path(directory, name).absolute())


def _precision(job: Job) -> str:
    train = job.config.get("train", {})
    name = job.setting.get("precision") or train.get("precision", "fp32")
    uses_tf32 = name == "fp32" and job.setting.get("on_gpu") and train.get("tf32")
    return "tf32" if uses_tf32 else "bf16" if name == "auto" else name


def _is_deterministic(job: Job) -> bool:
    is_exact = job.config.get("train", {}).get("exact") or _precision(job) in ("fp32", "tf32")
    return bool(is_exact) or not job.setting.get("on_gpu", True)


def _rounding(job: Job) -> list[Any]:
    """Equal for jobs that round alike. A CUDA graph launches the kernels that would run without it."""
    paths = [name for name in job.setting.get("fast_paths", ()) if name != "CUDA graphs"]
    train = job.config.get("train", {})
    return [job.setting | {"fast_paths": paths}, train.get("micro_batch"), train.get("micro_tokens")]


def _describe(setting: dict[str, Any]) -> str:
    if "ranks" not in setting:
        return "an unknown layout"
    parallel = ParallelConfig.model_validate(setting["parallel"])
    device = setting.get("device") or ("GPU" if setting["on_gpu"] else "CPU")
    return f"{parallel.describe(setting['ranks'])}, {parallel.backend}, {setting['precision']}, {device}"
