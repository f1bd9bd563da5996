"""What all backends share: the learning-rate schedule, the loss scale, and the state by tensor name."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from fp16 import DynamicLossScaler, LossScaler
from megalm.config import Fp16Config
from megalm.contracts import LocalShard, Observe, Shard, State
from megalm.optim.schedule import LR_FACTOR, AnnealingLR
from megalm.parallel.replicas import find_drift
from megalm.parallel.state import NamedState
from megalm.runtime.timers import PhaseTimers

_CAUTIOUS_SCALE = 256.0


class Schedule(Protocol):
    """A learning-rate schedule such as `AnnealingLR`. Its state is JSON data."""

    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Recipe:
    """How to train on any backend. The optimizer is a factory, since only the backend knows which shards it updates."""

    optimizer: Callable[[Sequence[LocalShard]], torch.optim.Optimizer]
    schedule: Callable[[torch.optim.Optimizer], Schedule]
    precision: str = "fp32"
    fp16: Fp16Config = field(default_factory=Fp16Config)
    clip_grad: float = 0.0

    def loss_scaler(self) -> LossScaler:
        fp16 = self.fp16
        if self.precision != "fp16":
            return LossScaler(1)
        if fp16.loss_scale is not None:
            return LossScaler(fp16.loss_scale)
        return DynamicLossScaler(fp16.initial_scale, 2, fp16.window, fp16.min_scale, fp16.hysteresis)


def materialize(module: nn.Module, device: torch.device, *, recurse: bool = True) -> None:
    """Allocate a meta module's tensors on `device`, with zeros for the parameters."""
    if any(tensor.is_meta for tensor in (*module.parameters(recurse), *module.buffers(recurse))):
        for parameter in module.to_empty(device=device, recurse=recurse).parameters(recurse):
            parameter.detach().zero_()


class BaseBackend:
    def __init__(
        self, model: nn.Module, state: NamedState, recipe: Recipe, device: torch.device, timers: PhaseTimers
    ) -> None:
        self._model = model
        self._state = state
        self._recipe = recipe
        self._device = device
        self._timers = timers
        self._schedule = recipe.schedule(state.optimizer)
        self._scaler = recipe.loss_scaler()

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._state.optimizer

    def _set_training(self, training: bool) -> None:
        if self._model.training != training:
            self._model.train(training)

    @property
    def _cautious_scale(self) -> float:
        """A low loss scale for passes outside a step, where an overflow could not be skipped."""
        return min(self._scaler.loss_scale, _CAUTIOUS_SCALE)

    def forget_graphs(self) -> None:
        pass

    def finish_step(self, overflow: bool, applied: bool) -> None:
        self._scaler.update_scale(overflow)
        if applied:
            self._schedule.step()

    @property
    def lr(self) -> float:
        group = self._state.optimizer.param_groups[0]
        return group["lr"] if group.get(LR_FACTOR, 1) == 1 else cast(AnnealingLR, self._schedule).get_lr()

    @property
    def loss_scale(self) -> float | None:
        return self._scaler.loss_scale if self._recipe.precision == "fp16" else None

    @property
    def can_lower_loss_scale(self) -> bool:
        return not self._scaler.at_floor

    def drifted_parameter(self) -> str | None:
        return find_drift(self._state.local_shards)

    def state(self) -> State:
        values = {"schedule": self._schedule.state_dict(), "loss_scaler": self._scaler.state_dict()}
        return State(self._state.shards(), values)

    def gradients(self) -> list[Shard]:
        return []

    def make_optimizer_state(self, saved: Collection[str]) -> None:
        self._state.make_missing(saved)

    def adopt(self) -> None:
        self._state.adopt()

    def load_values(self, values: Mapping[str, Any]) -> None:
        self._schedule.load_state_dict(values["schedule"])
        self._scaler.load_state_dict(values["loss_scaler"])

    def close(self) -> None:
        pass


def nearest_nonfinite(gradients: Mapping[str, Tensor | None]) -> str | None:
    """A NaN spreads from the output back, so the last parameter that has one is the nearest to its source."""
    bad = (
        name
        for name, grad in reversed(list(gradients.items()))
        if grad is not None and not grad.isfinite().all()
    )
    return next(bad, None)


@contextmanager
def observing_gradients(parameters: Mapping[str, Tensor], observe: Observe) -> Iterator[None]:
    """Show `observe` each gradient as autograd delivers it, before FSDP or DeepSpeed reduces it."""

    def show(name: str, grad: Tensor | None) -> None:
        if grad is not None:
            observe(name, grad)

    with ExitStack() as hooks:
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(partial(show, name)))
        yield
