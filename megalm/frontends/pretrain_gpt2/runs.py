"""What --save, --load and --finetune mean: which folder the run lives in, and what it starts from."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from megalm.checkpoint import CheckpointFolder, is_run, open_checkpoint, run_of
from megalm.config import Config, load_config, stored_config
from megalm.convert import find_iteration, saved_iteration
from megalm.corpora import numbered_names
from megalm.frontends.flags import Flags
from megalm.runtime.errors import UserError

_STAMP = r"\d\d-\d\d-\d\d-\d\d(-\d+)?"


@dataclass(frozen=True)
class Start:
    """Where a run lives and what it starts from. `saved` is the config of the checkpoint that it resumes at `step`."""

    folder: Path
    resume_from: Path | None = None
    init_from: str | None = None
    step: int = 0
    saved: Config | None = None

    @property
    def loaded(self) -> str | None:
        """The run, checkpoint or model whose weights the job takes."""
        if self.saved is None:
            return self.init_from
        return str(self.folder if _steps(self.folder) else self.resume_from)


def _has_started(path: Path) -> bool:
    return (is_run(path) and (path / ".lock").exists()) or bool(_steps(path))


def _steps(run: Path) -> list[int]:
    return CheckpointFolder.of_run(run).steps()


def _named(folder: Path, experiment: str) -> list[Path]:
    """List the experiment's run folders, newest first. Their names have no year, so this uses the files' times."""

    def modified(run: Path) -> float:
        return max(path.stat().st_mtime for path in (run, *run.glob("checkpoints")))

    named = [path for path in folder.glob("*") if re.fullmatch(re.escape(experiment) + _STAMP, path.name)]
    return sorted(named, key=modified, reverse=True)


def _runs_in(folder: Path, experiment: str) -> list[Path]:
    """List the experiment's runs that have started. Those with a checkpoint come first."""
    return sorted(filter(_has_started, _named(folder, experiment)), key=lambda run: not _steps(run))


def _is_fine_tuning(run: Path) -> bool:
    with suppress(UserError):
        config = load_config(run)
        return bool(config.model.init_from and not config.run.start_step)
    return False


def _new_run(root: Path, experiment: str) -> Path:
    names = numbered_names(experiment + time.strftime("%m-%d-%H-%M"))
    return next(root / name for name in names if not (root / name).exists())


def _resume(folder: Path, resume_from: Path | None = None) -> Start:
    """Resume from the folder's own checkpoint if it has one, or else from `resume_from`."""
    if not _steps(folder) and resume_from is None:
        return Start(folder)
    with open_checkpoint(folder if _steps(folder) else resume_from or "", quick=True) as checkpoint:
        return Start(folder, resume_from, None, checkpoint.step, stored_config(checkpoint.manifest.config))


def _from_weights(root: Path, experiment: str, source: str, step: int = 0) -> Start:
    """Resume the run that started from these weights before, or else start a new one."""
    for run in _runs_in(root, experiment):
        with suppress(UserError):
            if (started := load_config(run)).model.init_from == source and started.run.start_step == step:
                resumed = _resume(run)
                return Start(run, None, source, resumed.step or step, resumed.saved)
    return Start(_new_run(root, experiment), None, source, step)


def find_model(flags: Flags, in_place: bool = False) -> str:
    """Resolve --load. In a folder of runs, pick this experiment's newest run.

    If --save is the same folder (`in_place`), prefer runs of this job's kind: fine-tuning or pretraining.
    """
    path = Path(flags.load).expanduser()
    if not path.exists() or _has_started(path):
        return str(path.resolve()) if path.exists() else flags.load
    runs = _runs_in(path, flags.experiment_name)
    alike = [run for run in runs if in_place and _is_fine_tuning(run) == flags.finetune]
    older = (run for run in _named(path, flags.experiment_name) if run.is_dir() and find_iteration(run))
    return str(next(chain(alike, runs, older), path).resolve())


def find_start(flags: Flags) -> Start:
    experiment = flags.experiment_name
    if os.sep in experiment:
        raise UserError(f"--experiment-name is {experiment}, but it must be a name and no path.")
    root = Path(flags.save or Path(flags.summary_dir, "runs")).expanduser()
    if not flags.load:
        flags.unused("without --load", "finetune", "no_load_optim", "no_load_lr_scheduler", "no_load_rng")
        return Start(_new_run(root, experiment))
    in_place = bool(flags.save) and root.resolve() == Path(flags.load).expanduser().resolve()
    source = find_model(flags, in_place)
    loaded = Path(source)
    parent_run = run_of(loaded) if loaded.name.startswith("step_") else None
    if _has_started(loaded) or parent_run:
        if flags.finetune and not (in_place and _is_fine_tuning(loaded)):
            return _from_weights(root, experiment, source)
        folder = loaded if in_place else root / (parent_run or loaded).name
        if folder.resolve() == parent_run:  # An earlier checkpoint starts a branch in a new folder.
            folder = folder.with_name(f"{folder.name}-from-{loaded.name}")
        elif folder.resolve() == loaded and not flags.save:  # Without --save, the loaded run must not change.
            folder = _new_run(root, experiment)
        if folder.is_dir() and find_iteration(folder):
            raise UserError(
                f"The run would go on in {folder}, which holds another program's checkpoints. Choose another --save."
            )
        start = _resume(folder, None if folder.resolve() == loaded else loaded)
        if start.saved and not start.resume_from:
            return replace(start, init_from=start.saved.model.init_from)
        return start
    if (iteration := find_iteration(loaded) if loaded.is_dir() else None) is not None:
        return _from_weights(root, experiment, source, 0 if flags.finetune else saved_iteration(iteration))
    if in_place and not flags.finetune and not (loaded / "config.json").exists():
        flags.notices.append(
            f"{flags.load} holds no run of the experiment {experiment}, so one starts afresh."
        )
        return Start(_new_run(root, experiment))
    if loaded.is_dir() and not (loaded / "config.json").exists():
        raise UserError(
            f"--load is {flags.load}, which holds no checkpoint, and no run of the experiment {experiment}."
        )
    return _from_weights(root, experiment, source)
