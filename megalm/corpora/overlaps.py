"""Refusing folders and patterns that also match held-out data, the run's own files or the cache."""

import logging
import os
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from data_utils.errors import DataError
from data_utils.indexed import is_corpus
from data_utils.preparation import cache_folder, check_outside_cache, find_inputs
from data_utils.readers import could_match
from data_utils.remote import AnyPath, as_path
from megalm.config import WRITTEN_BY_A_RUN, DataConfig, load_config
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)

_TRAINING_KEYS = ("data.train", "data.mono", "data.parallel")

# A file of each kind that a run writes. Patterns are tested against these before any of them exists.
_RUN_FILES = (
    "metrics.jsonl",
    "metrics.previous.jsonl",
    "rollbacks.jsonl",
    "job-history.jsonl",
    "config.yaml",
    "wandb.json",
    "tokenizer/tokenizer.json",
    "tokenizer/tokenizer.model",
    "tensorboard/events.out.tfevents.0",
    "checkpoints/step_00000001/manifest.json",
    "checkpoints/step_00000001/tokenizer/tokenizer.json",
    "checkpoints/step_00000001/model/shard.safetensors",
)
_RUN_FOLDERS = ("checkpoints", "frozen", "profile", "tensorboard", "tokenizer", "wandb")


class _Use(NamedTuple):
    """A file, or the index of a prepared corpus, and the entry of the config that leads to it."""

    key: str
    entry: str
    file: AnyPath

    @property
    def is_named_directly(self) -> bool:
        return is_corpus(self.entry) or as_path(self.entry) == self.file

    def __str__(self) -> str:
        return self.key if self.is_named_directly else f"{self.entry} of {self.key}"


def check_overlaps(data: DataConfig, run_dir: str) -> None:
    """Refuse training on held-out files, and reading the files of the run or of the cache as data."""
    run_folder = Path(run_dir).expanduser()
    entries = list(_entries(data))
    for key, entry in entries:
        check_outside_cache([entry], cache_folder(data.cache_dir))
        if data.trains and not is_corpus(entry):
            for name in _RUN_FILES:
                if could_match(entry, run_folder / name):
                    raise _reads_the_run(key, entry, run_folder / name)
    uses = [
        _Use(key, entry, as_path(f"{item.path}.idx") if item.prepared else item.path)
        for key, entry in entries
        for item in find_inputs([entry])
    ]
    if data.trains:
        _check_not_written_by_run(uses, run_folder)
    _check_held_out(uses, data, run_folder)


def _entries(data: DataConfig) -> Iterator[tuple[str, str]]:
    """Each file, folder or pattern that the config names, with its key."""
    for key in ("train", "valid", "test"):
        yield from ((f"data.{key}", path) for source in getattr(data, key) for path in source.path)
    for key in ("mono", "valid_mono"):
        yield from ((f"data.{key}", path) for paths in getattr(data, key).values() for path in paths)
    for key in ("parallel", "valid_parallel"):
        for pair in getattr(data, key):
            yield from ((f"data.{key}", path) for path in (*pair.source, *pair.target))


def _check_not_written_by_run(uses: list[_Use], run_folder: Path) -> None:
    """Refuse inputs that are existing files of the run, also when they are reached through a link."""
    run_paths = tuple(f"{run_folder.resolve() / name}/" for name in (*_RUN_FILES, *_RUN_FOLDERS))
    run_paths += (f"{run_folder.resolve()}/hang-",)  # The stacks of a job that hung.
    for use in uses:
        if isinstance(use.file, Path) and f"{os.path.realpath(use.file)}/".startswith(run_paths):
            raise _reads_the_run(use.key, use.entry, use.file)


def _reads_the_run(key: str, entry: str, file: AnyPath) -> UserError:
    return UserError(
        f"{entry} of {key} covers {file}, so the run's own files would be read as data. Put run.dir outside "
        "it, or name the data more narrowly."
    )


def _check_held_out(uses: list[_Use], data: DataConfig, run_folder: Path) -> None:
    """Refuse held-out files that are also trained on, unless both keys name the file directly."""
    trained_on: dict[Hashable, list[_Use]] = {}
    for use in uses:
        if use.key in _TRAINING_KEYS:
            trained_on.setdefault(_identity(use.file), []).append(use)
    leaks = (
        (held_out, training)
        for held_out in uses
        if held_out.key not in _TRAINING_KEYS
        for training in trained_on.get(_identity(held_out.file), [])
        if not (held_out.is_named_directly and training.is_named_directly)
    )
    if (leak := next(leaks, None)) is None:
        return
    held_out, training = leak
    under_another_name = f" (as {training.file})" if training.file != held_out.file else ""
    problem = (
        f"{held_out.file} is held out by {held_out}, but {training} trains on it too{under_another_name}."
    )
    if _is_stored_with(data, run_folder):
        _log.warning("%s The stored run goes on as it began, so its held-out scores are too good.", problem)
        return
    raise UserError(f"{problem} Move the file, or name the data by patterns that do not overlap.")


def _identity(file: AnyPath) -> Hashable:
    """Equal for all the names and links of one file."""
    if not isinstance(file, Path):
        return file
    status = file.stat()
    return status.st_dev, status.st_ino


def _is_stored_with(data: DataConfig, run_folder: Path) -> bool:
    """Whether the folder holds a run that has saved a checkpoint with this training and held-out data."""
    if not any(run_folder.glob("checkpoints/step_*")):
        return False
    with suppress(OSError, UserError, DataError):
        if (run_folder / "config.yaml").read_bytes().startswith(WRITTEN_BY_A_RUN.encode()):
            return list(_entries(load_config(run_folder).data)) == list(_entries(data))
    return False
