"""Verifying a config: one process, the layout, and then a checkpoint's way from one to the other and back."""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from megalm.backends import process_groups
from megalm.checkpoint import CheckpointFolder
from megalm.config import Config, dump_config, load_config
from megalm.engine import Callback
from megalm.errors import EXIT_MISTAKE, RunFailed, UserError
from megalm.files import becomes_visible, disk_errors
from megalm.hardware import default_device
from megalm.verify._alone import run_trial
from megalm.verify._record import Record, Verdict
from megalm.verify._trial import in_one_process, resumed, trial_config
from megalm.world import World

_log = logging.getLogger(__name__)

_TALKATIVE = ("megalm.run", "megalm.checkpoint", "megalm.engine")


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
    if steps < 2:
        raise UserError(f"It takes at least 2 steps to save and resume, not {steps}.")
    with ExitStack() as stack:
        job = world or stack.enter_context(closing(World(default_device())))
        folder = stack.enter_context(scratch_folder(Path(config.run.dir).expanduser().parent, job))
        stack.enter_context(_quiet())

        def prepare() -> None:
            own = trial_config(config, job.size, steps, shrink=shrink, tokenizer=folder / "tokenizer")
            (folder / "trial.yaml").write_text(dump_config(own, stated_only=True))

        with job.taking_its_time(), process_groups(job, "ddp"):
            job.first(prepare)
        trial = job.each(
            lambda: becomes_visible(folder / "trial.yaml") and load_config(folder / "trial.yaml")
        )
        assert isinstance(trial, Config)
        if job.size == 1:
            _log.warning("This job has one rank, so nothing is split. Start the layout's ranks by --nproc.")
        alone = in_one_process(trial, job.size)
        agreed: dict[str, float] = {}

        def saved_by(run: str) -> Path:
            return CheckpointFolder.of_run(folder / run).of_step(trial.train.save_every)

        _log.info("Running %d steps in one process.", steps)
        _run_alone(alone.replace("run", dir=str(folder / "first")), folder, "write", job)
        layout = f"{trial.parallel.describe(job.size)}, {trial.parallel.backend}"
        for run, own, doing, suffix in (
            ("layout", trial, f"Running them on {layout}", ""),
            (
                "there",
                resumed(trial, saved_by("first")),
                "Resuming on that layout from one process",
                ", resumed on the layout",
            ),
            (
                "back",
                resumed(alone, saved_by("there")),
                "Resuming in one process from that layout",
                ", resumed in one process",
            ),
        ):
            _log.info("%s.", doing)
            own = own.replace("run", dir=str(folder / run))
            if run == "back":
                verdict = _run_alone(own, folder, "compare", job)
            else:
                verdict = run_trial(own, Record(folder, job, writing=False), job, callbacks)
            agreed |= {subject + suffix: error for subject, error in verdict.agreed.items()}
            if (difference := verdict.difference) is not None:
                return Verdict(agreed, replace(difference, subject=difference.subject + suffix))
        return Verdict(agreed)


@contextmanager
def scratch_folder(parent: Path, world: World) -> Iterator[Path]:
    """A new one that all ranks see, and that is gone afterwards."""

    @disk_errors(UserError, f"A scratch folder cannot be made in {parent}")
    def make() -> str:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="verify-", dir=parent.absolute())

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
def _quiet() -> Iterator[None]:
    """What four short runs say of their scratch folders is of no use."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _TALKATIVE)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _run_alone(config: Config, folder: Path, verb: str, world: World) -> Verdict:
    """In a process of its own, which knows of no process group."""

    def run() -> dict[str, object]:
        (path := folder / f"{verb}.yaml").write_text(dump_config(config, stated_only=True))
        torch.cuda.empty_cache()
        command = [
            sys.executable,
            "-c",
            "from megalm.verify._alone import main; main()",
            str(path),
            str(folder),
            verb,
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        cause = (done.stderr.strip().splitlines() or [f"It ended with status {done.returncode}."])[-1]
        if done.returncode == EXIT_MISTAKE:
            raise UserError(cause)
        if done.returncode:
            raise RunFailed(
                f"The run in one process failed. If the model is too large for it, use --shrink. {cause}"
            )
        return json.loads(path.with_suffix(".json").read_text())

    with world.taking_its_time():
        return Verdict.from_json(world.first(run))
