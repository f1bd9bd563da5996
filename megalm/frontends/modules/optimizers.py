"""Optimizers over a user's own parameters, and their stand-ins over the shards that a backend holds."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from fp16 import FP16_Optimizer
from megalm.config import OptimConfig
from megalm.contracts import LocalShard
from megalm.optim import AdamKernel, ShardAwareOptimizer, build_optimizer
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)

OPTIMIZER_TYPES = {
    "adam": "adamw",
    "adamw": "adamw",
    "adafactor": "adafactor",
    "lion": "lion",
    "lamb": "lamb",
}
# Each weight's update needs no other weight, so any part of a tensor may be stepped on its own.
_ELEMENTWISE = {
    *("AdamW", "Adam", "SGD", "RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta"),
    *("Lion", "FusedAdam", "DeepSpeedCPUAdam"),
}
_SOURCE = "source_group"


def get_optimizer_param_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The trainable parameters that decay, and those that do not: biases, and all of a module named like a norm."""
    spared = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "norm" in type(module).__name__.lower() or "bias" in name.split("_")
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter not in spared]},
        {"params": [parameter for parameter in trained if parameter in spared], "weight_decay": 0.0},
    ]


def get_optimizer(
    param_groups: Iterable[Any],
    lr: float = 1e-3,
    weight_decay: float = 0,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_eps: float = 1e-8,
    cpu_optimizer: bool = False,
    cpu_torch_adam: bool = False,
    optimizer: str = "adam",
    fp16: bool = False,
    loss_scale: float = 0,
    dynamic_loss_scale: bool = True,
    loss_scale_window: int = 1000,
    min_scale: float = 1,
    hysteresis: int = 2,
) -> Any:
    """`cpu_optimizer` asks for DeepSpeed's CPU Adam, unless `cpu_torch_adam`. `fp16` wraps it in FP16_Optimizer."""
    if (name := OPTIMIZER_TYPES.get(str(optimizer).lower())) is None:
        raise UserError(f"The optimizer is {optimizer!r}. Choose one of {', '.join(OPTIMIZER_TYPES)}.")
    if cpu_optimizer and name != "adamw":
        raise UserError(f"cpu_optimizer is a kind of Adam, and the optimizer is {optimizer}.")
    values: Any = {"name": name, "lr": lr, "weight_decay": weight_decay, "betas": (adam_beta1, adam_beta2)}
    adam: AdamKernel = "deepspeed_cpu" if cpu_optimizer and not cpu_torch_adam else "torch"
    built = optimizer_over(param_groups, OptimConfig.model_construct(**values, eps=adam_eps), adam)
    if not fp16:
        return built
    scaling = {"scale_window": loss_scale_window, "min_scale": min_scale, "delayed_shift": hysteresis}
    dynamic = dynamic_loss_scale and not loss_scale
    return FP16_Optimizer(built, loss_scale or 1, dynamic, scaling if dynamic else None)


def optimizer_over(param_groups: Iterable[Any], config: OptimConfig, adam: AdamKernel = "torch") -> Any:
    given = list(param_groups)
    given = given if all(isinstance(group, Mapping) for group in given) else [{"params": given}]
    groups = [
        {"weight_decay": config.weight_decay, **group, "params": list(group["params"])} for group in given
    ]
    local_shards = [
        LocalShard("", p, (mpu.Box.whole("", p.shape),)) for group in groups for p in group["params"]
    ]
    if not local_shards:
        raise UserError("The model has no trainable parameter.")
    return build_optimizer(local_shards, config, adam=adam, groups=groups)


class UserOptimizer:
    """A user's `optimizer` over `model`, and any `scheduler` of it. It is a backend's optimizer and schedule.

    Where the backend holds other tensors, a stand-in of the optimizer steps those, with the same settings.
    """

    def __init__(self, model: nn.Module, optimizer: Any, scheduler: Any = None) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self._parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._running, self._position = optimizer, 0
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if foreign := stepped - set(self._parameters.values()):
            raise UserError(
                f"The optimizer holds {len(foreign)} tensor(s) that are no parameters of the model. Build it "
                "from this model's own fp32 parameters."
            )
        self.trained = {name for name, p in self._parameters.items() if p in stepped and p.requires_grad}
        if not self.trained:
            raise UserError("The model has no trainable parameter.")
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise UserError("ReduceLROnPlateau needs a metric. Step it in a callback, and set warm_up=0.")

    def check(self, backend: str) -> None:
        """Refuse what would give another run on parts of tensors than on whole ones."""
        kind = type(self.optimizer).__name__
        knows_parts = isinstance(self.optimizer, ShardAwareOptimizer) and backend != "deepspeed"
        in_parts = backend != "ddp" or mpu.get_model_parallel_world_size() > 1
        if in_parts and not (kind in _ELEMENTWISE or knows_parts):
            raise UserError(
                f"{kind} may need whole tensors, and here each rank steps parts of them. Use plain data parallelism, "
                f"or one of {', '.join(sorted(_ELEMENTWISE))}."
            )
        if backend != "ddp" and any(self.optimizer.state.values()):
            _log.warning(
                "The optimizer's present state is left behind: this backend keeps its own, in shards."
            )

    def place(self, local_shards: Sequence[LocalShard]) -> Any:
        """Return the optimizer that steps `local_shards`, which have the names of the model's parameters."""
        tensors = {self._parameters[held.name]: held.tensor for held in local_shards}
        if any(own is not held for own, held in tensors.items()):
            self._running = running = object.__new__(type(self.optimizer))
            vars(running).update(vars(self.optimizer), state=defaultdict(dict), param_groups=[])
            vars(running).pop("step", None)  # torch's schedulers bind it to the original.
            for number, group in enumerate(self.optimizer.param_groups):
                if members := [tensors[own] for own in group["params"] if own in tensors]:
                    running.param_groups.append({**group, "params": members, _SOURCE: number})
        if isinstance(self._running, ShardAwareOptimizer):
            self._running.place(local_shards)
        return self._running

    def step(self) -> None:
        self._position += 1
        if self.scheduler is not None:
            vars(self.optimizer)["_opt_called"] = True  # Or torch warns that it has never stepped.
            self.scheduler.step()
        self.follow()

    def follow(self) -> None:
        """Hand the stand-in the settings that a scheduler or a callback has changed."""
        if self._running is not self.optimizer:
            for group in self._running.param_groups:
                source = self.optimizer.param_groups[group[_SOURCE]]
                group.update({key: value for key, value in source.items() if key != "params"})

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """By replay, since a scheduler's own state may be anything."""
        while self._position < state["position"]:
            self.step()
