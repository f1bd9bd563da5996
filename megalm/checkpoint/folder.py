"""A run's folder of checkpoints: their names, the locks of their readers, and pruning."""

import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from megalm.checkpoint.manifest import MANIFEST, Checkpoint
from megalm.checkpoint.retention import SavedWith, best_step, permanent_steps, steps_to_keep
from megalm.config import CheckpointConfig
from megalm.runtime.errors import UserError
from megalm.runtime.files import sync_folder
from megalm.runtime.locks import Lock

_log = logging.getLogger(__name__)

_IN_A_RUN = "checkpoints"
EXPERIMENT_NAMES = "checkpoint-{}"
_STEP_NAMES = "step_{:08d}"
_NAME = re.compile(r"(?:step_(?=\d{8})|checkpoint-)(\d+)")
_TURN_SECONDS = 60  # A turn lasts for a few calls to the file system.


def is_run(path: Path) -> bool:
    """Whether `path` has a folder for checkpoints, which may be empty."""
    return (path / _IN_A_RUN).is_dir()


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint. One that has lost its manifest is recognized by its name.

    transformers' Trainer uses such names too, but its folders have a config.json.
    """
    if (path / MANIFEST).exists():
        return True
    is_named_so = path.name.startswith(("step_", "checkpoint-"))
    return is_named_so and path.is_dir() and not (path / "config.json").exists()


def run_of(checkpoint: Path) -> Path | None:
    return checkpoint.parent.parent if checkpoint.parent.name == _IN_A_RUN else None


class CheckpointFolder:
    """Any process may list and read checkpoints. Only the one with the run's lock may change the folder."""

    def __init__(self, path: Path, names: str = _STEP_NAMES) -> None:
        self.path, self._names = path, names
        self._locks = path / ".locks"
        self._saved_with: dict[int, SavedWith] = {}

    @classmethod
    def of_run(cls, run: Path, names: str = _STEP_NAMES) -> Self:
        return cls(run / _IN_A_RUN, names)

    @classmethod
    def at(cls, path: Path) -> Self:
        """The folder for a path that a user gave, which may be the run folder or the checkpoints' folder itself."""
        if not is_run(path):
            return cls(path)
        of_experiment = cls.of_run(path, EXPERIMENT_NAMES)
        return of_experiment if of_experiment.steps() else cls.of_run(path)

    def in_run(self, run: Path) -> Self:
        """The corresponding folder in another run folder."""
        return type(self)(run / self.path.name, self._names)

    def steps(self) -> list[int]:
        """The steps of the committed checkpoints, oldest first."""
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        numbered = ((name, int(match[1])) for name in names if (match := _NAME.fullmatch(name)))
        return sorted(step for name, step in numbered if name == self._names.format(step))

    def of_step(self, step: int) -> Path:
        return self.path / self._names.format(step)

    def new_staging(self) -> Path:
        # A random name, since the ranks of a killed job may still be writing to theirs.
        staging = self.path / f".staging-{uuid.uuid4().hex}"
        staging.mkdir(parents=True)
        return staging

    def commit(self, staging: Path, step: int) -> None:
        for folder in [*(entry for entry in staging.iterdir() if entry.is_dir()), staging]:
            sync_folder(folder)
        staging.rename(self.of_step(step))
        self._saved_with.pop(step, None)  # A rollback may have set an earlier one of this step aside.
        sync_folder(self.path)

    def sweep(self) -> None:
        """Remove what a killed job left half written or half deleted."""
        for leftover in [*self.path.glob(".staging-*"), *self.path.glob(".deleting-*")]:
            shutil.rmtree(leftover, ignore_errors=True)

    def set_aside(self, step: int, why: str = "damaged") -> Path:
        """Rename a bad checkpoint, which frees its name and keeps its files for salvage.

        If it was the best, the link `best` moves to the best of those that are left.
        """
        path, link = self.of_step(step), self.path.parent / "best"
        aside = path.rename(path.with_name(f"{path.name}.{why}-{uuid.uuid4().hex[:6]}"))
        if link.is_symlink() and link.readlink() == path.relative_to(link.parent):
            link.unlink()
            saved = self._read_manifests()
            rules = saved[max(saved)].rules if saved else None
            if rules is not None and (best := best_step(saved, rules)) is not None:
                self._point_to(best)
        return aside

    def prune(self, config: CheckpointConfig, lock: Lock | None = None) -> None:
        """Delete the checkpoints that neither `config` nor the rules that they were saved under keep.

        A folder without a readable manifest is left alone, since nothing shows that this run wrote it.
        """
        saved = self._read_manifests()
        if config.keep_best and (best := best_step(saved, config)) is not None:
            self._point_to(best)
        for step in sorted(saved.keys() - steps_to_keep(saved, config)):
            doomed = self.path / f".deleting-{uuid.uuid4().hex}"
            if lock is not None:
                lock.check()  # Each deletion may take long.
            with self._turn():
                if self._has_reader(self.of_step(step).name):
                    continue  # The next save tries again.
                self.of_step(step).rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)

    def replaceable_steps(self, config: CheckpointConfig) -> set[int]:
        """The checkpoints that later saves will prune, and whose disk space they can therefore use."""
        saved = self._read_manifests()
        return saved.keys() - permanent_steps(saved, config)

    def _read_manifests(self) -> dict[int, SavedWith]:
        steps = self.steps()
        for step in set(steps) - self._saved_with.keys():
            with suppress(UserError):
                self._saved_with[step] = SavedWith.of(Checkpoint(self.of_step(step)).manifest)
        return {step: self._saved_with[step] for step in steps if step in self._saved_with}

    def _point_to(self, step: int) -> None:
        link, new = self.path.parent / "best", self.path / f".deleting-{uuid.uuid4().hex}"
        is_ours = link.is_symlink() and link.readlink().parent == Path(self.path.name)
        if is_ours or not os.path.lexists(link):
            with suppress(OSError):  # Not every file system has links.
                new.symlink_to(self.of_step(step).relative_to(link.parent))
                new.replace(link)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Protect the checkpoint `name` from pruning. Check inside the context that it still exists."""
        reader = Lock(self._locks / f"{name}.{uuid.uuid4().hex}.reader", str(self.path / name))
        try:
            try:
                if _NAME.fullmatch(name):  # Nothing else is ever pruned.
                    with self._turn():
                        reader.acquire(_TURN_SECONDS)
            except OSError as error:
                _log.warning(
                    "%s cannot be locked (%s), so a live run could prune it.",
                    self.path / name,
                    error.strerror,
                )
            yield
        finally:
            reader.remove()

    def _has_reader(self, name: str) -> bool:
        for path in self._locks.glob(f"{name}.*.reader*"):
            reader = Lock(path.with_name(path.name.partition(".reader")[0] + ".reader"), name)
            try:
                if reader.is_held():
                    return True
            except PermissionError:  # Another user's, which cannot be tested.
                return True
            reader.remove()
        return False

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A short lock, so that no reader arrives between a pruner's check for readers and its rename."""
        self._locks.mkdir(exist_ok=True)
        turn = Lock(self._locks / "turn", str(self.path))
        turn.acquire(_TURN_SECONDS)
        try:
            yield
        finally:
            turn.release()
