"""A model folder that follows the run's newest checkpoint."""

import logging
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from megalm.config import Config
from megalm.convert import export_model, transformers_can_express
from megalm.engine import Callback, Loop
from megalm.errors import UserError
from megalm.files import disk_errors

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


class Deploy(Callback):
    """For rank 0. Each file is replaced at once, and files of other names stay."""

    def __init__(self, config: Config, checkpoint_of: Callable[[int], Path]) -> None:
        self._folder = Path(config.checkpoint.deploy or "").expanduser()
        self._checkpoint_of = checkpoint_of
        self._for_transformers = transformers_can_express(config.model)

    def start(self, loop: Loop) -> None:
        self._world = loop.world

    def after_save(self, step: int) -> None:
        try:
            with disk_errors(UserError, f"{self._folder} cannot be written"), self._world.taking_its_time():
                self._refresh(step)
        except UserError as error:  # The checkpoint is safe, and that is no reason to stop.
            _log.warning("The deploy folder was not refreshed: %s", error)

    def _refresh(self, step: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / _MARK).touch()
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".") as staging:
            new = Path(staging, "model")
            export_model(
                self._checkpoint_of(step),
                new,
                format="hf" if self._for_transformers else "megalm",
                check=False,
            )
            stale = {path.name for path in self._folder.iterdir() if _WEIGHTS.fullmatch(path.name)}
            for path in [path for path in new.rglob("*") if path.is_file()]:
                (target := self._folder / path.relative_to(new)).parent.mkdir(exist_ok=True)
                stale.discard(path.replace(target).name)
            for name in stale:
                (self._folder / name).unlink()
