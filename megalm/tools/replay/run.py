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

from megalm.checkpoint import FROZEN, Checkpoint, CheckpointFolder, DamagedCheckpoint, NoIntactCheckpoint
from megalm.config import Config
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import disk_errors
from megalm.runtime.hardware import default_device
from megalm.runtime.world import World
from megalm.tools.replay.causes import Conditions, other_causes
from megalm.tools.replay.configs import changes_rounding, check_overrides, is_inside, replay_configs
from megalm.tools.replay.explaining import Explanation
from megalm.tools.replay.history import History, read_history
from megalm.tools.replay.probe import Done, Probe
from megalm.tools.replay.records import Job, Row, governing, job_of, read_records
from megalm.tools.replay.verdict import Comparison, Verdict, compare, judge, noises_for_drift
from megalm.tools.verify import only_errors_from, scratch_folder
from megalm.training.run import check_run, train, unused_layout_settings
from megalm.training.run.folder import JOB_HISTORY

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    """What a replay has found. It is the same on all ranks."""

    run: Path
    history: History
    start: int
    recorded_by: Job
    replayed_by: Job
    rows: list[Row]
    comparisons: list[Comparison]
    verdict: Verdict
    explanation: Explanation


def check_replay(run: Path, step: int, overrides: Sequence[str], ranks: int) -> Config:
    """Raise the errors that need neither ranks nor data. Returns the config that the replay begins with."""
    check_overrides(overrides)
    configs = replay_configs(run, read_history(run, step), overrides, ranks)
    for config in configs:
        if not config.phases:  # Checking phases would prepare the data of all of them.
            check_run(config, ranks, prepare=False)
    return configs[0]


def replay(
    run: Path,
    step: int,
    overrides: Sequence[str] = (),
    world: World | None = None,
    *,
    samples: int = 5,
    prepare: Callable[[Config], None] = lambda config: None,
) -> Replay:
    """Run `step` of a run again on torch.distributed's ranks, or in this process alone. Every rank must call it.

    The explanation has the text of the worst `samples`. `prepare` is called with the config before a job starts.
    """
    check_overrides(overrides)
    with ExitStack() as stack:
        job = world or stack.enter_context(closing(World(default_device())))
        stack.enter_context(only_errors_from("megalm.checkpoint", "megalm.training"))
        unusable: list[int] = []
        while True:
            # Rank 0 alone reads the records, since a live run keeps changing them.
            with job.taking_its_time():
                read = job.first(lambda: read_history(run, step, unusable).model_dump(exclude_none=True))
            history = History.model_validate(read)
            try:
                return _replay_from(run, history, overrides, job, samples, prepare)
            except (UserError, RunFailed) as error:
                if (path := history.checkpoint) is None:
                    raise
                # A replay takes no lock, so a live run may prune the checkpoint at any time.
                exists = job.first(Path(path).exists)
                if exists and not isinstance(error, NoIntactCheckpoint):
                    raise
                _log.warning("Skipping the %s checkpoint %s.", "damaged" if exists else "pruned", path)
                unusable.append(history.start)


def _replay_from(
    run: Path,
    history: History,
    overrides: Sequence[str],
    world: World,
    samples: int,
    prepare: Callable[[Config], None],
) -> Replay:
    configs = world.each(lambda: replay_configs(run, history, overrides, world.size))
    prepare(configs[0])
    if overrides and not configs[0].parallel.auto:  # The job itself is silenced.
        for notice in unused_layout_settings(configs[0]):
            _log.warning(notice)
    origin = history.checkpoint or "the run's first weights, since it has kept no checkpoint before"
    _log.info("Replaying steps %s to %s from %s.", f"{history.start + 1:,}", f"{history.stop:,}", origin)
    probe = Probe(history, samples=samples)
    own_jobs = _run_steps(run, history, configs, world, probe)
    conditions = Conditions(history, own_jobs, probe.configs, changes_rounding(overrides))
    comparisons = compare(history, probe.rows, conditions)

    if first := next((own for own in comparisons if not own.agrees), None):
        doubts, others = world.first(lambda: other_causes(conditions, probe.rows, first.step)), []
        for noise in noises_for_drift(first, conditions):
            _log.info("The replay differs from the record. Replaying again, to measure what rounding can do.")
            again = Probe(history, noise=noise)
            _run_steps(run, history, configs, world, again)
            others.append(again.rows)
            verdict = judge(history, comparisons, others, doubts)
            if verdict.status != "hardware_suspect":
                break
    else:
        verdict = judge(history, comparisons)
    assert probe.explanation is not None and probe.start_step is not None
    return Replay(
        run,
        history,
        probe.start_step,
        job_of(history.jobs, history.step),
        job_of(own_jobs, history.step),
        list(probe.rows.values()),
        comparisons,
        verdict,
        probe.explanation,
    )


def _run_steps(
    run: Path, history: History, configs: Sequence[Config], world: World, probe: Probe
) -> list[Job]:
    """Run the history's steps, and return the records of the jobs that did so."""
    gc.collect()  # An earlier replay's model may still hold the memory.
    with scratch_folder(_scratch_parent(run, world), world, "megalm-replay-") as folder:
        if checkpoint := history.checkpoint:
            world.first(lambda: _link_checkpoint(Path(checkpoint), folder))
        with suppress(Done):
            for config in configs:
                placed = config.replace("run", dir=str(folder))
                train(placed, world, callbacks=[probe], console=False, look_ahead=False)
            raise UserError(f"{run} ends before step {history.step:,}.")
        jobs = world.first(lambda: [job.model_dump() for job in read_records(folder / JOB_HISTORY, Job)])
    return governing([Job.model_validate(job) for job in jobs])


def _scratch_parent(run: Path, world: World) -> Path:
    """The temporary folder or, for several hosts, the working folder, which they are likelier to share."""
    host = socket.gethostname()
    is_one_host = not world.any(host != world.first(lambda: host))
    parent = Path(tempfile.gettempdir()) if is_one_host else Path.cwd()
    if world.first(lambda: is_inside(parent, run)):
        fix = "Set TMPDIR to another folder" if is_one_host else "Start it from another folder"
        raise UserError(f"A replay keeps its own files in {parent}, which lies in the run. {fix}.")
    return parent


def _link_checkpoint(source: Path, folder: Path) -> None:
    """Locks and pruning then happen in `folder`, and can at most remove a link."""
    targets = {source: CheckpointFolder.of_run(folder).path / source.name}
    with suppress(DamagedCheckpoint):  # The job finds that too.
        if frozen := Checkpoint(source).frozen:
            targets[frozen.path] = folder / FROZEN / frozen.path.name
    with disk_errors(UserError, f"Links to {source} cannot be made in {folder}"):
        for original, target in targets.items():
            target.mkdir(parents=True)
            for directory, _, files in os.walk(original):
                copy = target / Path(directory).relative_to(original)
                copy.mkdir(exist_ok=True)
                for name in files:
                    (copy / name).symlink_to(Path(directory, name).absolute())
