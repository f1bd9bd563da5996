"""save_dir and load_dir: megalm's checkpoints by iteration, the tracker file, and the older layout."""

import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

import mpu
from data_utils.readers import read_text_file
from megalm.checkpoint import (
    Checkpoint,
    CheckpointFolder,
    CheckpointWriter,
    Lock,
    is_checkpoint,
    is_run,
    open_checkpoint,
)
from megalm.config import CheckpointConfig
from megalm.contracts import State
from megalm.convert import load_tensors
from megalm.frontends.modules import load_weights, report_fit
from megalm.frontends.trainer.arguments import Arguments
from megalm.frontends.trainer.log import Clock
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.files import disk_errors, replace_file
from megalm.runtime.world import World
from megalm.training import Loop, Save, StepResult

_log = logging.getLogger(__name__)

_TRACKER = "latest_iteration.txt"
_LOCK_SECONDS = 5


@dataclass(frozen=True)
class Loaded:
    """What was read from `folder`. The older layout has no `checkpoint`."""

    iteration: int = 0
    checkpoint: Checkpoint | None = None
    folder: Path | None = None


@contextmanager
def load(arguments: Arguments, model: nn.Module, world: World) -> Iterator[Loaded]:
    """Give `model` the weights of load_dir, if there is one."""
    if not arguments.load_dir:
        yield Loaded()
        return
    folder = Path(
        world.first(lambda: str(_find(Path(arguments.load_dir or "").expanduser(), arguments.load_type)))
    )
    _log.info("Loading %s.", folder)
    if any(folder.glob("pytorch_model*.bin")):
        if arguments.load_optim or arguments.load_rng:
            _log.warning("%s has the older layout, of which only the weights are read.", folder)
        yield Loaded(world.each(lambda: _load_older(folder, model)), None, folder)
        return
    with open_checkpoint(folder, world) as checkpoint:
        for flag, section in (("optim", "optimizer"), ("rng", "generators")):
            stated = checkpoint.manifest.config.get("trainer", {}).get(
                f"save_{flag}", checkpoint.entries(section)
            )
            if getattr(arguments, f"load_{flag}") and not stated:
                raise UserError(f"load_{flag} is set, but {folder} was saved without save_{flag}.")
        world.each(lambda: load_weights(checkpoint, model))
        yield Loaded(checkpoint.step, checkpoint, folder)


def _checkpoints_of(save_dir: Path) -> CheckpointFolder:
    """They lie in save_dir/checkpoints, as in any run folder. A save_dir of that name holds them itself."""
    itself = CheckpointFolder(save_dir)
    if not is_run(save_dir) and (save_dir.name == "checkpoints" or itself.steps()):
        return itself
    return CheckpointFolder.of_run(save_dir)


def _find(root: Path, load_type: str) -> Path:
    if not root.is_dir():
        raise UserError(f"load_dir is {root}, and there is no such folder.")
    if not (root / _TRACKER).is_file():
        if load_type == "best" and (root / "best").is_dir():
            return (root / "best").resolve()
        if not (is_checkpoint(root) or _checkpoints_of(root).steps() or any(root.glob("pytorch_model*.bin"))):
            raise UserError(f"load_dir is {root}, which has no {_TRACKER} and is no iteration's folder.")
        return root.resolve()
    words = read_text_file(root / _TRACKER).split()
    word = dict(zip(("latest", "best"), words, strict=False)).get(load_type, "")
    if len(words) > 2 or not re.fullmatch(r"[0-9]{1,18}", word):
        raise UserError(
            f"{root / _TRACKER} names no {load_type} iteration. It must hold the latest, a tab, and the best."
        )
    for folder in (_checkpoints_of(root).of_step(int(word)), root / str(int(word))):
        if folder.is_dir():
            return folder
    raise UserError(
        f"{root / _TRACKER} names iteration {word} as the {load_type}, and {root} has no such folder."
    )


def _load_older(folder: Path, model: nn.Module) -> int:
    """Returns the iteration."""
    rank, ranks = mpu.get_model_parallel_rank(), mpu.get_model_parallel_world_size()
    files = sorted(folder.glob("pytorch_model_[0-9][0-9].bin"))
    if len(files) != ranks and (folder / "pytorch_model.bin").is_file():
        files = [folder / "pytorch_model.bin"]
    if len(files) != ranks:
        raise UserError(
            f"{folder} has the weights of {len(files)} model-parallel rank(s), and this job has {ranks}."
        )
    content = load_tensors(files[rank])
    stored = content.get("module", content) if isinstance(content, dict) else None
    if not isinstance(stored, dict):
        raise UserError(f"{files[rank]} holds no dict of weights under `module`.")
    own, weights = model.state_dict(), {}
    for name, tensor in stored.items():
        if isinstance(tensor, Tensor):  # A wrapper such as DDP may have left its prefix.
            weights[name if name in own else re.sub(r"^(module\.)+", "", str(name))] = tensor
    for name in own:
        if name in weights and own[name].shape != weights[name].shape:
            raise UserError(
                f"{files[rank]} does not fit this model: {name} has the shape {list(own[name].shape)} here, and "
                f"{list(weights[name].shape)} there."
            )
    report_fit(str(files[rank]), own.keys() - weights.keys(), weights.keys() - own.keys(), len(own))
    model.load_state_dict(weights, strict=False)
    stated = content.get("iteration")
    if isinstance(stated, int) and stated >= 0:
        return stated
    return int(folder.name) if folder.name.isdecimal() else 0


class SaveDir:
    """One job holds it. `<iteration>` is a link to that checkpoint."""

    def __init__(self, path: str | os.PathLike[str], model: Any) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = _checkpoints_of(self.path)
        self.lock = Lock(self.path / ".lock", f"save_dir {self.path}")
        self._model = model
        self._stale_after: int | None = None
        self._inherited: Path | None = None

    def hold(self, stack: ExitStack, world: World, loaded: Loaded) -> None:
        """What the folder has beyond the checkpoint that this job `loaded` is set aside at its first save."""
        continues = loaded.checkpoint

        @disk_errors(UserError, f"save_dir {self.path} cannot be written")
        def acquire() -> None:
            self._check_is_own(loaded.folder)
            self.checkpoints.path.mkdir(parents=True, exist_ok=True)
            self.lock.acquire(_LOCK_SECONDS)
            self.checkpoints.new_staging()
            self.checkpoints.sweep()

        stack.callback(self.lock.release)
        world.first(acquire)
        is_own = continues is not None and continues.path.resolve().parent == self.checkpoints.path.resolve()
        self._inherited = None if is_own or continues is None else continues.path.resolve().parent
        self._stale_after = continues.step if continues and is_own else -1

    def _check_is_own(self, loaded: Path | None) -> None:
        """Refuse a folder whose checkpoints or tracker another program wrote, unless this job goes on from them."""
        for step in self.checkpoints.steps():
            path = self.checkpoints.of_step(step)
            try:
                is_own = "trainer" in Checkpoint(path).manifest.config
            except UserError:  # A damaged one tells nothing.
                continue
            if not is_own:
                raise UserError(
                    f"save_dir is {self.path}, and {path} was not saved by a Trainer. Choose another save_dir."
                )
        goes_on_from_it = loaded is not None and loaded.resolve().parent == self.path.resolve()
        if self._has_foreign_tracker() and not goes_on_from_it:
            raise UserError(
                f"save_dir is {self.path}, whose {_TRACKER} another program wrote. Choose another save_dir, or give "
                "this folder as load_dir too, to go on from it."
            )

    def _has_foreign_tracker(self) -> bool:
        """FlagAI's names a folder `<iteration>`, where megalm's names a link."""
        if not (tracker := self.path / _TRACKER).exists():
            return False
        if not (match := re.fullmatch(rb"([0-9]{1,18})\t[0-9]{1,18}", tracker.read_bytes())):
            return True
        latest = self.path / match[1].decode()
        return latest.is_dir() and not latest.is_symlink() and int(match[1]) not in self.checkpoints.steps()

    def refuge(self, world: World) -> "SaveDir":
        """Once the lock is lost: this folder in its new place if it was moved, and else a new one beside it."""
        beside = f"{self.path.absolute()}.rescued-{uuid.uuid4().hex[:6]}"
        other = SaveDir(world.first(lambda: str(self.lock.moved_to() or beside)), self._model)
        other._stale_after, other._inherited = self._stale_after, self._inherited
        return other

    def before_commit(self, staging: Path) -> None:
        self.lock.check()
        if hasattr(self._model, "save_config"):
            self._model.save_config(str(staging / "config.json"))
        if self._stale_after is None:
            return
        if self._has_foreign_tracker():
            kept = shutil.copy(self.path / _TRACKER, self.path / f"earlier-{uuid.uuid4().hex[:6]}-{_TRACKER}")
            _log.info("%s now follows this run. A copy of the earlier one is %s.", self.path / _TRACKER, kept)
        stale, self._stale_after = [s for s in self.checkpoints.steps() if s > self._stale_after], None
        if not stale:
            return
        earlier = self.path / f"earlier-{uuid.uuid4().hex[:6]}"
        (earlier / self.checkpoints.path.relative_to(self.path)).mkdir(parents=True)
        links = [str(step) for step in stale if self._is_own_link(step)]
        folders = [str(self.checkpoints.of_step(step).relative_to(self.path)) for step in stale]
        for name in (_TRACKER, *links, *folders):
            with suppress(FileNotFoundError):
                (self.path / name).rename(earlier / name)
        _log.warning(
            "%s had %d checkpoint(s) that this run does not follow. They are now in %s.",
            self.path,
            len(stale),
            earlier,
        )

    def _is_own_link(self, iteration: int) -> bool:
        link = self.path / str(iteration)
        return link.is_symlink() and link.readlink().name == self.checkpoints.of_step(iteration).name

    def note(self, iteration: int) -> None:
        """Once that checkpoint is committed."""
        folder = self.checkpoints.of_step(iteration)
        with suppress(OSError):  # Not every file system has links, and the name may be a user's.
            # An existing link may lead to the best of a run that this folder once followed.
            if self._is_own_link(iteration):
                (self.path / str(iteration)).unlink()
            (self.path / str(iteration)).symlink_to(folder.relative_to(self.path))
        best = Checkpoint(folder).manifest.state["trainer"]["best_iteration"]
        if best is not None and self._inherited and not (link := self.path / str(best)).exists():
            with suppress(OSError):  # It lies with the run that this one goes on from.
                link.symlink_to(CheckpointFolder(self._inherited).of_step(best).resolve(strict=True))
        if best is None or not (self.checkpoints.of_step(best).is_dir() or (self.path / str(best)).is_dir()):
            best = iteration
        replace_file(self.path / _TRACKER, f"{iteration}\t{best}")


class _Writer(CheckpointWriter):
    """Its rescue follows the layout of a save_dir and updates the tracker, so that load_dir finds the checkpoint."""

    def __init__(self, folder: SaveDir, world: World) -> None:
        keep_all = CheckpointConfig(keep_last=0, keep_best=False)
        super().__init__(folder.checkpoints, world, keep_all, folder.before_commit, folder.lock)
        self._save_dir = folder

    def rescue(self, step: int, state: State, **facts: Any) -> NoReturn:
        refuge = self._save_dir.refuge(self._world)
        writer = _Writer(refuge, self._world)
        writer.after_commit = refuge.note
        writer.save(step, state, wait=True, prune=False, **facts)
        raise RunFailed(
            f"This job has lost save_dir {self._save_dir.path}, which was moved, removed or taken by another job. It "
            f"has saved iteration {step} in {refuge.path}, and stops. To go on, give that folder as load_dir."
        ) from None


class SaveByIteration(Save):
    """At the interval, at each new best, and at the end. Nothing is pruned."""

    def __init__(
        self,
        folder: SaveDir,
        world: World,
        arguments: Arguments,
        clock: Clock,
        state: Callable[[Loop], State],
    ) -> None:
        plain = bool | int | float | str
        stated = {
            name: v
            for name in Arguments.__annotations__
            if isinstance(v := getattr(arguments, name, None), plain)
        }
        super().__init__(_Writer(folder, world), 0, {"trainer": stated}, state)
        self._folder, self._clock, self._interval = folder, clock, arguments.save_interval

    def is_news(self, loop: Loop, result: StepResult) -> bool:
        return loop.new_best or super().is_news(loop, result)  # The tracker must find the best.

    def is_due(self, loop: Loop) -> bool:
        return loop.stopping or loop.new_best or self._clock.has_passed(self._interval)

    def checkpoint_number(self, loop: Loop) -> int:
        return self._clock.iteration

    def after_save(self, step: int) -> None:
        self._folder.note(step)
