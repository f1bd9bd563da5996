"""From the name of a model to the model on disk."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megalm.checkpoint import open_checkpoint
from megalm.convert._folder import CONFIG, FolderModel, is_model_folder
from megalm.convert._hub import hub_model
from megalm.convert._megatron import MegatronModel, find_iteration
from megalm.convert._stored import CheckpointModel, StoredModel
from megalm.errors import UserError
from megalm.world import World


@contextmanager
def open_model(
    name: str | os.PathLike[str],
    world: World | None = None,
    *,
    quick: bool = False,
    shape: Mapping[str, Any] | None = None,
) -> Iterator[StoredModel]:
    """A run folder's newest checkpoint, a checkpoint, a model folder or a hub name. See `open_checkpoint`.

    An mp_rank checkpoint takes from `shape` the model keys that it does not store.
    """
    path, world = Path(name).expanduser(), world or World(alone=True)
    with world.taking_its_time():
        stored = world.each(lambda: _unless_checkpoint(os.fspath(name), path, shape or {}))
    if stored is not None:
        yield stored
        return
    with open_checkpoint(path, world, quick=quick) as checkpoint:
        yield CheckpointModel(checkpoint)


def _unless_checkpoint(name: str, path: Path, shape: Mapping[str, Any]) -> StoredModel | None:
    if not name or not os.path.exists(path):
        return FolderModel(hub_model(name))
    if path.is_file():
        raise UserError(
            f"{path} is a file. Give the folder of the model, with its {CONFIG} or its checkpoints."
        )
    if iteration := find_iteration(path):
        return MegatronModel(iteration, shape)
    return FolderModel(path) if is_model_folder(path) and not (path / "checkpoints").is_dir() else None
