"""Verifying a config: it runs in one process and on its layout, and each then resumes the other's checkpoint."""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from megalm.checkpoint import CheckpointFolder
from megalm.config import Config, dump_config, load_config
from megalm.parallel import process_groups
from megalm.runtime.errors import EXIT_MISTAKE, RunFailed, UserError
from megalm.runtime.files import becomes_visible, disk_errors
from megalm.runtime.hardware import default_device
from megalm.runtime.world import World
from megalm.tools.verify.alone import run_trial
from megalm.tools.verify.record import RESUMED_ALONE, Record, Verdict
from megalm.tools.verify.trial import in_one_process, resumed, trial_config
from megalm.training import Callback
from megalm.training.run import config_of_phase, unused_layout_settings, with_chosen_layout

_log = logging.getLogger(__name__)

_ALONE_PROGRAM = "from megalm.tools.verify.alone import main; main()"


def verify_config(
    config: Config,
    world: World | None = None,
    *,
    steps: int = 4,
    shrink: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Verdict:
    """Compare the first `steps` of `config`, on torch.distributed's ranks, with those of one process.

    Every rank must call it. `callbacks` are given to the layout's runs alone.
    """
    return verify_configs([config], world, steps=steps, shrink=shrink, callbacks=callbacks)[0]


def verify_configs(
    configs: Sequence[Config],
    world: World | None = None,
    *,
    steps: int = 4,
    shrink: bool = False,
    callbacks: Sequence[Callback] = (),
) -> list[Verdict]:
    """Verify each config. Configs that differ only in their layout share one single-process reference run."""
    if steps < 2:
        raise UserError(f"It takes at least 2 steps to save and resume, not {steps}.")
    with ExitStack() as stack:
        job = world or stack.enter_context(closing(World(default_device())))
        folder = stack.enter_context(scratch_folder(Path(configs[0].run.dir).expanduser().parent, job))
        stack.enter_context(only_errors_from("megalm.checkpoint", "megalm.training"))
        references: dict[str, _Run] = {}  # By the text of their config.
        trials = []
        for number, config in enumerate(configs):
            chosen = with_chosen_layout(config_of_phase(config), job)
            for notice in unused_layout_settings(chosen):  # The runs themselves are silenced.
                _log.warning(notice)
            own = _prepare(chosen, folder / f"trial{number}", job, steps, shrink)
            alone = in_one_process(own, job.size)
            first = _Run(alone, folder / f"reference{number}", "first")
            trials.append(_Trial(own, references.setdefault(dump_config(alone), first), f"trial{number}"))
        if job.size == 1:
            _log.warning("This job has one rank, so nothing is split. Start the layout's ranks by --nproc.")

        _log.info("Running %d steps in one process.", steps)
        _run_alone(list(references.values()), "write", job)
        for trial in trials:
            trial.run_on_the_layout(job, callbacks)
        if agreeing := [trial for trial in trials if trial.verdict]:
            _log.info(
                "Resuming in one process from %s.", "that layout" if len(agreeing) == 1 else "each layout"
            )
            verdicts = _run_alone([trial.resume_in_one_process() for trial in agreeing], "compare", job)
            for trial, verdict in zip(agreeing, verdicts, strict=True):
                trial.verdict = trial.verdict.followed_by(verdict, RESUMED_ALONE)
        return [trial.verdict for trial in trials]


def _prepare(config: Config, folder: Path, world: World, steps: int, shrink: bool) -> Config:
    """Rank 0 makes the trial's config and prepares its data. The other ranks read that config from `folder`."""
    path = folder / "trial.yaml"

    def write() -> None:
        folder.mkdir()
        own = trial_config(config, world.size, steps, shrink=shrink, tokenizer=folder / "tokenizer")
        path.write_text(dump_config(own, stated_only=True))

    with world.taking_its_time(), process_groups(world, "ddp"):
        world.first(write)
    trial = world.each(lambda: becomes_visible(path) and load_config(path))
    assert isinstance(trial, Config)
    return trial


@dataclass(frozen=True)
class _Run:
    """One short run. Its run folder, `name`, lies in the folder of the `record` that it writes or is compared with."""

    config: Config
    record: Path
    name: str

    @property
    def placed_config(self) -> Config:
        return self.config.replace("run", dir=str(self.record / self.name))

    @property
    def checkpoint(self) -> Path:
        return CheckpointFolder.of_run(self.record / self.name).of_step(self.config.train.save_every)


class _Trial:
    """The runs that compare one layout with its `reference`, and the `verdict` on them so far."""

    def __init__(self, config: Config, reference: _Run, name: str) -> None:
        self._reference, self._name = reference, name
        self._fresh = _Run(config, reference.record, f"{name}-layout")
        self._resumed = _Run(resumed(config, reference.checkpoint), reference.record, f"{name}-there")
        self.verdict = Verdict()

    def run_on_the_layout(self, world: World, callbacks: Sequence[Callback]) -> None:
        parallel = self._fresh.config.parallel
        for run, doing, suffix in (
            (self._fresh, f"Running them on {parallel.describe(world.size)}, {parallel.backend}", ""),
            (self._resumed, "Resuming on that layout from one process", ", resumed on the layout"),
        ):
            if self.verdict:
                _log.info("%s.", doing)
                record = Record(run.record, world, writing=False)
                verdict = run_trial(run.placed_config, record, world, callbacks)
                self.verdict = self.verdict.followed_by(verdict, suffix)

    def resume_in_one_process(self) -> _Run:
        config = resumed(self._reference.config, self._resumed.checkpoint)
        return _Run(config, self._reference.record, f"{self._name}-back")


@contextmanager
def scratch_folder(parent: Path, world: World, prefix: str = "verify-") -> Iterator[Path]:
    """Create a temporary folder in `parent` that all ranks can see, and remove it afterwards."""

    @disk_errors(UserError, f"A scratch folder cannot be made in {parent}")
    def make() -> str:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix=prefix, dir=parent.absolute())

    def check() -> None:
        if not becomes_visible(folder):
            raise UserError(
                f"Rank {world.rank} does not see {folder}. Use a file system that all hosts share."
            )

    folder = Path(world.first(make))
    try:
        world.each(check)
        yield folder
    finally:
        if world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def only_errors_from(*names: str) -> Iterator[None]:
    """Silence these loggers, except for errors. A trial run's messages about its scratch folder help nobody."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _run_alone(runs: Sequence[_Run], verb: str, world: World) -> list[Verdict]:
    """Do the runs one after another in a new process, which has no process group."""
    paths = [run.record / f"{run.name}.yaml" for run in runs]

    def start() -> list[dict[str, object]]:
        for run, path in zip(runs, paths, strict=True):
            path.parent.mkdir(exist_ok=True)
            path.write_text(dump_config(run.placed_config, stated_only=True))
        torch.cuda.empty_cache()
        command = [sys.executable, "-c", _ALONE_PROGRAM, verb, *map(str, paths)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        cause = (done.stderr.strip().splitlines() or [f"It ended with status {done.returncode}."])[-1]
        if done.returncode == EXIT_MISTAKE:
            raise UserError(cause)
        if done.returncode:
            raise RunFailed(
                f"The run in one process failed. If the model is too large for it, use --shrink. {cause}"
            )
        return [json.loads(path.with_suffix(".json").read_text()) for path in paths]

    with world.taking_its_time():
        return [Verdict.from_json(values) for values in world.first(start)]
