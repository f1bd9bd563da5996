"""Finding a model by its path or hub name, and recognising its format."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from data_utils.errors import option_name
from megalm.checkpoint import EXPERIMENT_NAMES, CheckpointFolder, is_run, open_checkpoint
from megalm.convert.average import earlier_saves
from megalm.convert.folder import ADAPTER_CONFIG, CONFIG, is_model_folder, refuse_adapter
from megalm.convert.hub import hub_model
from megalm.convert.megatron import MegatronModel, find_iteration
from megalm.convert.single_file import SingleFileModel
from megalm.convert.stored import AveragedModel, CheckpointModel, EmaModel, StoredModel
from megalm.convert.wrapped import open_folder
from megalm.runtime.errors import UserError
from megalm.runtime.files import read_json
from megalm.runtime.world import World

_log = logging.getLogger(__name__)


@contextmanager
def open_model(
    name: str | os.PathLike[str],
    world: World | None = None,
    *,
    quick: bool = False,
    shape: Mapping[str, Any] | None = None,
    average: int = 1,
    ema: bool = False,
) -> Iterator[StoredModel]:
    """Open a run folder's newest checkpoint, a checkpoint, a model folder or a hub name[@revision].

    `quick` is as for `open_checkpoint`. `shape` has the model keys that older formats do not store. `average` is how
    many consecutive checkpoints to average, ending with the named one. `ema` takes a checkpoint's moving average of
    the weights. All ranks of `world` get the same commit of
    a hub model.
    """
    path, world = Path(name).expanduser(), world or World(alone=True)
    wrapped = (shape or {}).get("arch") == "transformers"
    with world.taking_its_time():
        if not world.first(lambda: bool(os.fspath(name)) and os.path.exists(path)):
            path = hub_model(os.fspath(name), world, wrapped=wrapped)
        stored = world.each(lambda: _unless_checkpoint(path, shape or {}, wrapped))
    if ema and average != 1:
        raise UserError(
            f"{option_name('ema')} and {option_name('average')} each average the weights. Give only one."
        )
    if stored is not None and (ema or average != 1):
        option = option_name("ema" if ema else "average")
        raise UserError(f"{option} needs a run folder or one of its checkpoints, and {name} is neither.")
    if stored is not None:
        yield stored
        return
    with ExitStack() as held:
        last = held.enter_context(open_checkpoint(path, world, quick=quick))
        model = EmaModel(last) if ema else CheckpointModel(last)
        if average != 1:
            paths = world.first(lambda: earlier_saves(last, average))
            earlier = [held.enter_context(open_checkpoint(own, world, quick=quick)) for own in paths]
            model = AveragedModel([*earlier, last])
            if not quick:
                _log.info("Averaging the checkpoints of steps %s.", ", ".join(map(str, model.steps)))
        yield model


def _unless_checkpoint(path: Path, shape: Mapping[str, Any], wrapped: bool) -> StoredModel | None:
    if not path.exists():
        raise UserError(
            f"{path} exists on rank 0's host, but not on {socket.gethostname()}. Put it where all hosts see it."
        )
    if path.is_file() and not is_model_folder(path.parent):
        return SingleFileModel(path, shape)
    if path.is_file():
        raise UserError(
            f"{path} is a file. Give the folder of the model, with its {CONFIG} or its checkpoints."
        )
    if (path / ADAPTER_CONFIG).exists():
        refuse_adapter(path)
    if iteration := find_iteration(path):
        return MegatronModel(iteration, shape)
    if is_run(path) and CheckpointFolder.at(path).steps():
        return None
    if is_model_folder(path) and (not is_run(path) or "model_type" in read_json(path / CONFIG)):
        return open_folder(path, wrapped=wrapped)
    _refuse_trainer_folder(path)
    return None


def _refuse_trainer_folder(path: Path) -> None:
    """Refuse the output folder of transformers' Trainer, whose models are in its checkpoint-N subfolders."""
    steps = CheckpointFolder(path, EXPERIMENT_NAMES).steps()
    newest = path / EXPERIMENT_NAMES.format(max(steps, default=0))
    if is_model_folder(newest) or (newest / ADAPTER_CONFIG).exists():
        raise UserError(f"{path} holds no model itself. Give one of its checkpoints, such as {newest}.")
