"""From the name of a model to the model on disk."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from megalm.checkpoint import Checkpoint, CheckpointFolder, is_run, open_checkpoint
from megalm.convert._folder import CONFIG, FolderModel, is_model_folder
from megalm.convert._hub import hub_model
from megalm.convert._megatron import MegatronModel, find_iteration
from megalm.convert._single_file import SingleFileModel
from megalm.convert._stored import AveragedModel, CheckpointModel, StoredModel
from megalm.errors import UserError
from megalm.world import World


@contextmanager
def open_model(
    name: str | os.PathLike[str],
    world: World | None = None,
    *,
    quick: bool = False,
    shape: Mapping[str, Any] | None = None,
    average: int = 1,
) -> Iterator[StoredModel]:
    """A run folder's newest checkpoint, a checkpoint, a model folder or a hub name. See `open_checkpoint`.

    Older formats take from `shape` the model keys that they do not store. `average` takes the mean of so
    many checkpoints of a run, which end with the named one.
    """
    path, world = Path(name).expanduser(), world or World(alone=True)
    with world.taking_its_time():
        stored = world.each(lambda: _unless_checkpoint(os.fspath(name), path, shape or {}))
    if stored is not None and average != 1:
        raise UserError(f"--average needs a run folder or one of its checkpoints, and {name} is neither.")
    if stored is not None:
        yield stored
        return
    with ExitStack() as held:
        last = held.enter_context(open_checkpoint(path, world, quick=quick))
        paths = world.first(lambda: _before(last, average))
        earlier = [held.enter_context(open_checkpoint(own, world, quick=quick)) for own in paths]
        yield AveragedModel([*earlier, last]) if earlier else CheckpointModel(last)


def _before(last: Checkpoint, count: int) -> list[str]:
    folder = CheckpointFolder(last.path.parent)
    steps = [step for step in folder.steps() if step < last.step] if count != 1 else []
    if not 1 <= count <= len(steps) + 1:
        raise UserError(
            f"--average is {count}, and {folder.path} has {len(steps) + 1} checkpoint(s) up to step {last.step}. "
            "checkpoint.keep_last sets how many a run keeps."
        )
    return [str(folder.of_step(step)) for step in steps[len(steps) + 1 - count :]]


def _unless_checkpoint(name: str, path: Path, shape: Mapping[str, Any]) -> StoredModel | None:
    if not name or not os.path.exists(path):
        return FolderModel(hub_model(name))
    if path.is_file() and not is_model_folder(path.parent):
        return SingleFileModel(path, shape)
    if path.is_file():
        raise UserError(
            f"{path} is a file. Give the folder of the model, with its {CONFIG} or its checkpoints."
        )
    if iteration := find_iteration(path):
        return MegatronModel(iteration, shape)
    return FolderModel(path) if is_model_folder(path) and not is_run(path) else None
