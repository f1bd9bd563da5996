"""The class that users call and subclass."""

import logging
import math
import numbers
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import mpu
from megalm.contracts import RunModel
from megalm.frontends.modules import (
    ModuleTask,
    call_model,
    dealt_batches,
    default_workers,
    evaluate_batches,
    label_shift,
    parameter_counts,
    precision_of,
    take_from_first,
    with_no_mems,
)
from megalm.frontends.trainer import launching, recomputation, store
from megalm.frontends.trainer.arguments import (
    BACKENDS,
    Arguments,
    check_arguments,
    tensor_size,
    warn_of_idle_arguments,
)
from megalm.frontends.trainer.fit import FINAL, Fit, Given, check_data, is_indexable
from megalm.frontends.trainer.log import log_evaluation
from megalm.frontends.trainer.scoring import MetricMethods, Scoring
from megalm.parallel import process_groups
from megalm.runtime import generators
from megalm.runtime.environment import rank_environment
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.hardware import HALF_TYPES
from megalm.runtime.logs import log_to_stderr
from megalm.runtime.timers import PhaseTimers
from megalm.training import Callback

_log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Trainer(Arguments):
    """Trains and evaluates a module. Where several ranks are asked for, constructing it starts them.

    Attributes:
        iteration, epoch: the micro-batches done, and the present epoch from 0.
        best_score, best_iteration: by `save_best`.
        rank, world_size, device: of this process.
        args: what `extra_args` made of the command line.
        metric_methods, collate_fn: those of the last `train`, which `evaluate` uses too.
    """

    def __post_init__(self) -> None:
        check_arguments(self)
        place = rank_environment()
        log_to_stderr(
            not (dist.get_rank() if dist.is_initialized() else place and place.rank), unless_configured=True
        )
        if self.extra_args is not None:
            self.args = launching.parse_extra(self.extra_args)
        os.environ.update(ENV_TYPE=self.env_type, MODEL_PARALLEL_SIZE=str(tensor_size(self)))
        self._world = launching.take_place(self)
        warn_of_idle_arguments(self)
        self.rank, self.world_size, self.device = self._world.rank, self._world.size, self._world.device
        self.timers = self.timers or PhaseTimers(self.device)
        if (self.seed or 0) <= 0 and tensor_size(self) > 1:
            # The ranks of a tensor-parallel group need equal random draws, even without a seed.
            generators.seed_all(self._world.first(torch.seed) % 2**62)
        self.set_seed(self.seed)
        self.iteration = self.epoch = 0
        self.best_score: Any = math.inf
        self.best_iteration: int | None = None
        self.metric_methods: MetricMethods = []
        self.collate_fn: Callable[[list[Any]], Any] | None = None
        self._fit: Fit | None = None
        self._has_loaded = False

    def set_seed(self, seed: int | None = 1234) -> None:
        """Seed Python, NumPy, torch and `mpu`, and the data order of the next `train`. None or 0 seeds nothing."""
        if not isinstance(seed, numbers.Integral | None):
            raise UserError(f"seed is {seed!r}, but it must be a whole number.")
        if seed is not None and seed > 0:
            self.seed = int(seed)
            generators.seed_all(self.seed)

    def forward_step(self, data: dict[str, Any], model: nn.Module, mems: Any = None) -> dict[str, Any]:
        """The mean `loss` of a batch, with `logits` and `hidden_states`. An override may add `num_items`."""
        return call_model(data, model, mems)

    def train(
        self,
        model: nn.Module | None = None,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        train_dataset: Any = None,
        valid_dataset: Any = None,
        metric_methods: MetricMethods = (),
        collate_fn: Callable[[list[Any]], Any] | None = None,
        find_unused_parameters: bool = True,
        *,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Run all epochs, or what load_dir leaves of them. Afterwards `model` has the last weights, on every rank."""
        module = _checked(model)
        Scoring(metric_methods or (), self.tokenizer, 0)
        self.metric_methods, self.collate_fn = metric_methods or [], collate_fn
        if lr_scheduler is not None and optimizer is None:
            raise UserError("lr_scheduler belongs to an optimizer, so give that too.")
        if wrong := [callback for callback in callbacks if not isinstance(callback, Callback)]:
            raise UserError(f"Each of callbacks must be a megalm.Callback, and {wrong[0]!r} is none.")
        if self.epochs:
            self._world.each(lambda: check_data("train_dataset", train_dataset, needs_length=True))
        elif valid_dataset is None and not self.load_dir:
            raise UserError("epochs is 0, which only evaluates, and there is no valid_dataset.")
        valid = None if valid_dataset is None else self._loader("valid_dataset", valid_dataset)
        _log.info("Trainable parameters: %s.", f"{parameter_counts(module)[0]:,}")
        with ExitStack() as stack:
            stack.enter_context(self._groups())
            stack.enter_context(_mode_restored(module))
            loaded, self._has_loaded = stack.enter_context(store.load(self, module, self._world)), True
            if not self.epochs:
                self.iteration = loaded.iteration
                if valid is not None:
                    self.evaluate_and_print_results(FINAL, self.forward_step, valid, module)
                return
            if self.checkpoint_activations:
                recomputation.turn_on(module)
            if self.deepspeed_activation_checkpointing and self.env_type == "deepspeed+mpu":
                stack.enter_context(recomputation.by_deepspeed())
            given = Given(
                module.train(),
                optimizer,
                lr_scheduler,
                train_dataset,
                collate_fn,
                find_unused_parameters,
                callbacks,
                valid,
            )
            self._fit = Fit(self, given, loaded, self._world, stack)
            stack.callback(setattr, self, "_fit", None)
            self._fit.run()
            states = generators.all_states()  # What the script draws next, such as a split, is again alike.
            take_from_first(list(states.values()), mpu.get_data_parallel_group(), self.device)
            generators.set_states(states)

    def _groups(self) -> AbstractContextManager[None]:
        """Several ranks have had theirs since the constructor, for the script's mpu layers."""
        if self.world_size == 1 and mpu.model_parallel_is_initialized() and not dist.is_initialized():
            mpu.destroy_model_parallel()  # Those hold no group, and FSDP and DeepSpeed need one.
        if mpu.model_parallel_is_initialized():
            return nullcontext()
        return process_groups(self._world, BACKENDS[self.env_type])

    def _loader(self, name: str, data: Any) -> Any:
        self._world.each(lambda: check_data(name, data, needs_length=False))
        if isinstance(data, DataLoader):
            return data
        workers = default_workers(self.device) if self.num_workers is None else self.num_workers
        workers = workers if is_indexable(data) else 0
        return DataLoader(data, self.batch_size, collate_fn=self.collate_fn, num_workers=workers)

    def evaluate(
        self,
        data_loader: Any = None,
        model: nn.Module | None = None,
        forward_step_func: Callable[..., Any] | None = None,
        verbose: bool = False,
    ) -> dict[str, Any]:
        """The loss and `metric_methods` of a DataLoader or dataset, the same on all ranks, which must all call it."""
        module, world, loader = _checked(model), self._world, self._loader("data_loader", data_loader)
        if not self._has_loaded:
            with store.load(self, module, world) as loaded:
                self.iteration, self._has_loaded = loaded.iteration, True
        scoring = Scoring(self.metric_methods, self.tokenizer, label_shift(module))
        pieces = dealt_batches(loader, world)
        with self._evaluating(module) as (run, half):
            task = ModuleTask(
                module, with_no_mems(forward_step_func or self.forward_step), self.device, half=half
            )
            keep = scoring.keep if self.metric_methods else None
            loss, kept = evaluate_batches(
                task, self._counted(pieces) if verbose else pieces, run, world, keep
            )
        return {"loss": loss, **(self._scores(scoring, kept) if keep else {})}

    def _scores(self, scoring: Scoring, kept: Sequence[Any]) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            try:
                return scoring.scores(kept)
            except Exception as error:
                if self.world_size == 1 or isinstance(error, UserError):
                    raise
                # An error that all ranks share lets them save before they end.
                raise RunFailed(f"A metric failed.\n{traceback.format_exc()}") from None

        return self._world.first(compute)

    def evaluate_and_print_results(
        self,
        prefix: str | None = None,
        forward_step_func: Callable[..., Any] | None = None,
        data_loader: Any = None,
        model: nn.Module | None = None,
        verbose: bool = False,
    ) -> dict[str, Any]:
        """Call `evaluate`, log its results under `prefix` (by default the iteration), and return them."""
        results = self.evaluate(data_loader, model, forward_step_func, verbose)
        log_evaluation(prefix or f"iteration {self.iteration}", results)
        return results

    def _counted(self, pieces: Iterator[Any]) -> Iterator[Any]:
        for number, piece in enumerate(pieces):
            if number % (self.log_interval or 1) == 0:
                _log.info("Evaluating iteration %d.", number + 1)
            yield piece

    @contextmanager
    def _evaluating(self, module: nn.Module) -> Iterator[tuple[RunModel, torch.dtype | None]]:
        """A module that is being trained runs on its backend."""
        if (fit := self._fit) is not None and module in (fit.hosted.module, fit.hosted.backend.model):
            fit.hosted.share_buffers()
            with _mode_restored(running := fit.hosted.backend.model), recomputation.turned_off(running):
                yield fit.hosted.backend.evaluate, fit.hosted.half
            return
        with _mode_restored(module), recomputation.turned_off(module), torch.no_grad():
            module.to(self.device).eval()
            half = HALF_TYPES.get(precision_of(self))
            yield lambda batch, function: function(module, batch), half


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, and is {type(model).__name__}.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("The model is on the meta device, and has no weights.")
    return model


@contextmanager
def _mode_restored(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
