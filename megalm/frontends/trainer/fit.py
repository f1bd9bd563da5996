"""One call of `Trainer.train`: the data, the backend and the callbacks, and through the loop."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import mpu
from megalm.checkpoint import GENERATORS, Checkpoint, restore_generators
from megalm.contracts import State
from megalm.frontends.modules import Hosted, with_no_mems
from megalm.frontends.trainer.arguments import lowest_loss
from megalm.frontends.trainer.log import Clock, LogLines
from megalm.frontends.trainer.position import find_position
from megalm.frontends.trainer.recipe import TrainerRecipe
from megalm.frontends.trainer.store import Loaded, SaveByIteration, SaveDir
from megalm.frontends.trainer.validation_set import fingerprint
from megalm.runtime import generators
from megalm.runtime.errors import EXIT_INTERRUPTED, UserError, exit_status
from megalm.runtime.world import World
from megalm.training import Callback, Console, Loop, StepResult, TensorBoard
from megalm.training.builder import LoopSpec, RunResult

_log = logging.getLogger(__name__)

FINAL = "final evaluate"


@dataclass(frozen=True)
class Given:
    """What `train` was called with."""

    model: nn.Module
    optimizer: Any
    scheduler: Any
    dataset: Any
    collate: Any
    find_unused: bool
    callbacks: Sequence[Callback]
    valid_loader: DataLoader[Any] | None


def is_indexable(data: Any) -> bool:
    return hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def check_data(name: str, data: Any, *, needs_length: bool) -> None:
    if data is None:
        raise UserError(f"{name} is missing.")
    is_loader = isinstance(data, DataLoader)
    try:
        if not len(data):
            raise UserError(f"{name} is empty{', or drops its only batch' * is_loader}.")
    except TypeError:
        if needs_length:
            raise UserError(
                f"{name} has no len(), which the schedule needs. Give its dataset a __len__."
            ) from None
    if needs_length and not (is_loader or is_indexable(data)):
        raise UserError(
            f"{name} cannot be read by index, so it cannot be shuffled. Give a DataLoader over it."
        )


class _AfterStep(Callback):
    """Calls a function after each step."""

    def __init__(self, action: Callable[[Loop], None]) -> None:
        self._action = action

    def after_step(self, loop: Loop, result: StepResult) -> None:
        self._action(loop)


class Fit:
    """It is built inside `stack`, which releases all that it holds."""

    def __init__(self, trainer: Any, given: Given, loaded: Loaded, world: World, stack: ExitStack) -> None:
        self._trainer, self._given, self._world = trainer, given, world
        self._failure: Exception | None = None
        position = find_position(trainer, given.dataset, given.collate, loaded.checkpoint, world)
        self._feed, self._resumed, self._loader_sizes = position
        self._steps = trainer.epochs * self._feed.steps_per_epoch
        ranks = mpu.get_data_parallel_world_size()
        accumulation = self._feed.identity.get("accumulation", trainer.gradient_accumulation_steps)
        batch = self._feed.identity.get("global_batch", trainer.batch_size * accumulation * ranks)
        recipe = world.each(lambda: TrainerRecipe(trainer, self._steps, batch))
        backend = recipe.backend(given.optimizer, given.find_unused)
        make_optimizer = partial(recipe.training, given.model, given.optimizer, given.scheduler, backend.adam)
        optimizer_from = loaded.checkpoint if trainer.load_optim else None
        if optimizer_from and not optimizer_from.entries("optimizer"):
            optimizer_from = None  # Plain SGD has no state.
        self.hosted = Hosted(given.model, make_optimizer, backend, world, trainer.timers, optimizer_from)
        stack.callback(self.hosted.close)
        stack.callback(self._feed.close)
        self._set_position(loaded)
        forward = with_no_mems(trainer.forward_step)
        self._loop = self.hosted.build_loop(self._loop_spec(stack, loaded), forward, self._feed, trainer.seed)
        if self._resumed:
            self._loop.load_values(self._resumed.manifest.state)
        self._set_generators(loaded.checkpoint)

    def _set_position(self, loaded: Loaded) -> None:
        trainer = self._trainer
        higher_is_better = trainer.save_best is not lowest_loss and trainer.metric_methods
        trainer.iteration, trainer.epoch = loaded.iteration, 0
        trainer.best_score, trainer.best_iteration = -math.inf if higher_is_better else math.inf, None
        self._best_measured_by = self._find_measure()
        if not self._resumed:
            return
        saved = self._resumed.manifest.state["trainer"]
        trainer.epoch = saved["epoch"]
        saved_measure = saved.get("best_measured_by")
        self._best_measured_by = self._best_measured_by or saved_measure
        if saved["best_iteration"] is not None and saved_measure in (None, self._best_measured_by):
            trainer.best_score, trainer.best_iteration = saved["best_score"], saved["best_iteration"]
        elif saved["best_iteration"] is not None:
            _log.warning(
                "valid_dataset or save_best has changed, so the best is chosen anew. The earlier best, iteration %d, "
                "stays where it is.",
                saved["best_iteration"],
            )
        if lacking := [name for name in ("load_optim", "load_rng") if not getattr(trainer, name)]:
            _log.warning("Without %s, this is not exactly the run that was saved.", " and ".join(lacking))

    def _find_measure(self) -> dict[str, str] | None:
        """What the best score depends on besides the weights. It is None if this job chooses no best."""
        loader, save_best = self._given.valid_loader, self._trainer.save_best
        if loader is None or save_best is None or not (self._trainer.save_dir or self._resumed):
            return None
        return {
            "valid_dataset": self._world.first(lambda: fingerprint(loader)),
            "save_best": getattr(save_best, "__name__", type(save_best).__name__),
        }

    def _set_generators(self, checkpoint: Checkpoint | None) -> None:
        trainer, rank = self._trainer, mpu.get_data_parallel_rank()
        if checkpoint and trainer.load_rng:
            if restore_generators(checkpoint, self._world):
                return
            _log.warning("The saved generators are of another layout, so they start afresh.")
        if (rank or trainer.iteration) and (trainer.seed or 0) > 0:
            generators.seed_replica(trainer.seed, trainer.iteration)

    def _loop_spec(self, stack: ExitStack, loaded: Loaded) -> LoopSpec:
        trainer, given = self._trainer, self._given
        step = self._resumed.manifest.state["progress"]["step"] if self._resumed else 0
        self._clock = clock = Clock(trainer, self._feed, step, self._steps)
        trackers = []
        if trainer.tensorboard_dir:
            events = Path(trainer.tensorboard_dir).expanduser() / trainer.experiment_name
            trackers.append(TensorBoard(events, trainer.iteration))
        spec = LoopSpec(
            self._steps,
            bookkeeping=[clock],
            console=Console("items", lines=False),
            trackers=trackers,
            report=LogLines(clock, trainer.log_interval),
            validation=_AfterStep(self._validate_at_interval),
            callbacks=[*given.callbacks, _AfterStep(self._validate_at_end)],
        )
        if not trainer.save_dir:
            return spec
        folder = SaveDir(trainer.save_dir, given.model)
        folder.hold(stack, self._world, loaded)
        save = SaveByIteration(folder, self._world, trainer, clock, self._state)
        return replace(spec, folder=folder.path, lock=folder.lock, save=save)

    def _validate_at_interval(self, loop: Loop) -> None:
        loop.new_best = False
        if self._clock.has_passed(self._trainer.eval_interval):
            self._validate(loop, f"epoch {self._trainer.epoch}")

    def _validate_at_end(self, loop: Loop) -> None:
        if loop.progress.step == loop.last_step and "eval/loss" not in loop.step_metrics:
            self._validate(loop, FINAL)

    def _validate(self, loop: Loop, prefix: str) -> None:
        """Evaluate, record the results and follow the best score. An error is raised once the weights are saved."""
        if self._given.valid_loader is None or self._failure is not None:
            return
        try:
            self._record(loop, self._evaluate(prefix))
        except Exception as error:
            if loop.world.size > 1 and exit_status(error) is None:
                raise
            self._failure, loop.stopping = error, True

    def _evaluate(self, prefix: str) -> dict[str, Any]:
        trainer, given = self._trainer, self._given
        return trainer.evaluate_and_print_results(
            prefix, trainer.forward_step, given.valid_loader, given.model
        )

    def _record(self, loop: Loop, results: dict[str, Any]) -> None:
        trainer = self._trainer
        tags = {"eval/loss" if name == "loss" else f"eval_metrics/{name}": v for name, v in results.items()}
        loop.record({"step": trainer.iteration, **tags})
        if trainer.save_best is None:
            return
        score = trainer.save_best(trainer.best_score, dict(results))
        score = loop.world.first(lambda: score.item() if hasattr(score, "item") else score)
        if score != trainer.best_score and score == score:  # NaN is never the best.
            trainer.best_score, trainer.best_iteration, loop.new_best = score, trainer.iteration, True

    def _state(self, loop: Loop) -> State:
        trainer = self._trainer
        left_out = ["optimizer"] * (not trainer.save_optim) + [GENERATORS] * (not trainer.save_rng)
        state = self.hosted.state(loop, left_out)
        state.values["trainer"] = {
            "epoch": trainer.epoch,
            "best_score": trainer.best_score,
            "best_iteration": trainer.best_iteration,
            "best_measured_by": self._best_measured_by,
            "loader": self._loader_sizes,
        }
        return state

    def run(self) -> None:
        loop, trainer = self._loop, self._trainer
        if loop.progress.step >= self._steps:
            _log.warning(
                "Nothing is trained: load_dir has done %d epoch(s) on data of this size. Raise epochs to go on, or "
                "set resume=False to start a new run from its weights.",
                trainer.epochs,
            )
            if self._given.valid_loader is not None:
                self._evaluate(FINAL)
            return
        loop.run()
        self.hosted.write_back()
        if self._failure is not None:
            raise self._failure
        if RunResult.of(loop, "updates").status != "finished":
            _log.info("To go on from iteration %d, give %s as load_dir.", trainer.iteration, trainer.save_dir)
            raise SystemExit(EXIT_INTERRUPTED)
