"""A model folder that follows the run's newest checkpoint."""

import logging
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mpu
from megalm.checkpoint import Checkpoint, CheckpointFolder, is_run, open_checkpoint
from megalm.config import Config, stored_config
from megalm.convert import export_model, nearest_family
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors, read_json, write_json
from megalm.runtime.world import World
from megalm.training import Callback
from megalm.training.run.folder import RunFolder, run_id

_log = logging.getLogger(__name__)

_MARK = ".megalm-deploy"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def check_deploy(config: Config) -> None:
    if not config.checkpoint.deploy:
        return
    folder = Path(config.checkpoint.deploy).expanduser()
    if folder.exists() and not (folder / _MARK).exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(
            f"checkpoint.deploy is {folder}, which holds something else that it would overwrite. Move that."
        )
    for key, model in (("model.init_from", config.model.init_from), ("loss.parent", config.loss.parent)):
        if model and Path(model).expanduser().resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"{key} is {model}, which this run would overwrite as its checkpoint.deploy. Move one."
            )
    _check_owner(folder, Path(config.run.dir).expanduser())


def _check_owner(folder: Path, run: Path) -> None:
    """The mark names the run that deploys here. A run that was moved keeps its folder, and a copy does not get it."""
    if not (folder / _MARK).exists() or folder.resolve().is_relative_to(run.resolve()):
        return
    if (folder / _MARK).stat().st_size:
        mark = read_json(folder / _MARK)
        owner: Path | None = Path(mark["run_dir"])
        same_run = mark["run_id"] == run_id(run)
        original_remains = mark["run_id"] == run_id(Path(mark["run_dir"]))
    elif CheckpointFolder.of_run(run).steps():
        # Release 0.1.0 left the mark empty, so the run's checkpoint has to tell.
        with open_checkpoint(run, quick=True) as checkpoint:
            stored = stored_config(checkpoint.manifest.config)
        owner = Path(stored.run.dir).expanduser()
        same_run = Path(stored.checkpoint.deploy or run).expanduser().resolve() == folder.resolve()
        original_remains = is_run(owner)
    else:
        owner, same_run, original_remains = None, False, False
    if not same_run or (original_remains and owner is not None and owner.resolve() != run.resolve()):
        whose = "another run" if owner is None or owner.resolve() == run.resolve() else f"the run in {owner}"
        raise UserError(
            f"This run would deploy to {folder}, which holds the model of {whose}. Move or remove that folder, or "
            "set checkpoint.deploy to another."
        )


class Deploy(Callback):
    """For rank 0. Each file is replaced at once, and files of other names stay."""

    def __init__(self, config: Config, run: RunFolder, world: World) -> None:
        self._folder = Path(config.checkpoint.deploy or "").expanduser()
        self._run, self._world = run, world

    def after_save(self, step: int) -> None:
        self._update(partial(self._refresh, step))

    def go_back(self) -> None:
        """After checkpoints were set aside as bad, deploy the newest that is left, or no weights if there is none."""
        if steps := self._run.checkpoints.steps():
            with mpu.unsharded():  # The job has no process groups between its attempts.
                self.after_save(steps[-1])
        elif (self._folder / _MARK).exists():
            self._update(self._withdraw)

    def _update(self, change: Callable[[], None]) -> None:
        try:
            with disk_errors(UserError, f"{self._folder} cannot be written"), self._world.taking_its_time():
                _check_owner(self._folder, self._run.path)  # Another job may have deployed here meanwhile.
                change()
        except UserError as error:  # The checkpoint is safe, and that is no reason to stop.
            _log.warning("The deploy folder was not refreshed: %s", error)

    def _weight_files(self) -> set[str]:
        return {path.name for path in self._folder.iterdir() if _WEIGHTS.fullmatch(path.name)}

    def _withdraw(self) -> None:
        for name in self._weight_files():
            (self._folder / name).unlink()
        _log.warning(
            "%s has no weights until the next save, since no sound checkpoint is left.", self._folder
        )

    def _refresh(self, step: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_json(
            self._folder / _MARK, {"run_id": run_id(self._run.path), "run_dir": self._run.path.resolve()}
        )
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".") as staging:
            new = Path(staging, "model")
            checkpoint = self._run.checkpoints.of_step(step)
            model = stored_config(Checkpoint(checkpoint).manifest.config).model
            export_model(
                checkpoint, new, format="megalm" if nearest_family(model).lost else "hf", check=False
            )
            stale = self._weight_files()
            for path in [path for path in new.rglob("*") if path.is_file()]:
                (target := self._folder / path.relative_to(new)).parent.mkdir(exist_ok=True)
                stale.discard(path.replace(target).name)
            for name in stale:
                (self._folder / name).unlink()
