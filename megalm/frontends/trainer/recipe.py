"""From Trainer's arguments and a DeepSpeed JSON to the precision, the optimizer and the schedule."""

import logging
import math
import os
from types import SimpleNamespace
from typing import Any

from torch import nn

import mpu
from fp16 import DynamicLossScaler, FP16_Optimizer
from megalm.config import DeepSpeedJson, Fp16Config, ScriptConfig, validate
from megalm.frontends.modules import (
    OPTIMIZER_TYPES,
    UserOptimizer,
    get_optimizer_param_groups,
    optimizer_over,
    precision_of,
)
from megalm.frontends.trainer.arguments import BACKENDS, Arguments, is_stated
from megalm.optim import AdamKernel, AnnealingLR, build_schedule
from megalm.runtime.extras import check_extra
from megalm.training.builder import BackendSpec

_log = logging.getLogger(__name__)

_BATCH_KEYS = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
_BMTRAIN_LOSS_SCALE = 1024
_BETAS = (0.9, 0.999)


class _Proportional:
    """A scheduler that gives the first group the rate of `schedule`. The other groups keep their ratio to it."""

    def __init__(self, optimizer: Any, schedule: AnnealingLR) -> None:
        self._groups, self._schedule = optimizer.param_groups, schedule
        rates = [float(group["initial_lr"]) for group in self._groups]
        self._shares = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        self._apply()

    def step(self) -> None:
        self._schedule.step()
        self._apply()

    def _apply(self) -> None:
        for group, share in zip(self._groups, self._shares, strict=True):
            group["lr"] = self._schedule.get_lr() * share


class TrainerRecipe:
    """What the JSON states wins over the arguments, but for the size of a batch."""

    def __init__(self, arguments: Arguments, steps: int, global_batch: int) -> None:
        self._arguments, self._steps = arguments, steps
        self._backend, self._ranks = BACKENDS[arguments.env_type], mpu.get_data_parallel_world_size()
        path = arguments.deepspeed_config if self._backend == "deepspeed" else None
        if self._backend == "deepspeed":
            check_extra("deepspeed", f"env_type={arguments.env_type}")
        values: dict[str, dict[str, Any]] = {
            "model": {"layers": arguments.num_checkpoints},
            "train": {
                "steps": max(1, steps),
                "global_batch": global_batch,
                "micro_batch": arguments.batch_size,
            },
            "optim": {},
            "parallel": {"backend": self._backend},
            "deepspeed": {
                "config": path and os.fspath(path),
                "ignore": _BATCH_KEYS,
                "recompute": arguments.deepspeed_activation_checkpointing,
            },
        }
        self._file = DeepSpeedJson(validate(ScriptConfig, values))
        stated = self._merged(values)
        precision = precision_of(arguments)
        fallbacks: dict[str, dict[str, Any]] = {
            "train": {"precision": precision, "clip_grad": arguments.clip_grad or 0},
            "optim": {
                "name": OPTIMIZER_TYPES[arguments.optimizer_type],
                "lr": arguments.lr,
                "weight_decay": arguments.weight_decay,
            },
        }
        if self._file.value(f"{precision}.enabled") is False:
            fallbacks["train"]["precision"] = "fp32"
        for name, section in fallbacks.items():
            values[name] |= {
                k: v for k, v in section.items() if k not in getattr(stated, name).model_fields_set
            }
        if "warmup_steps" not in stated.optim.model_fields_set and self._file.value("scheduler.type"):
            values["optim"]["warmup_steps"] = int(arguments.warm_up * steps)
        self._config = self._merged(values)
        self._tell_of_overruled(precision, global_batch)

    def _merged(self, values: dict[str, dict[str, Any]]) -> ScriptConfig:
        return self._file.merged(validate(ScriptConfig, values), self._ranks)

    def _tell_of_overruled(self, precision: str, global_batch: int) -> None:
        arguments, config = self._arguments, self._config
        agree = {
            "lr": config.optim.lr == arguments.lr,
            "weight_decay": config.optim.weight_decay == arguments.weight_decay,
            "optimizer_type": config.optim.name == OPTIMIZER_TYPES[arguments.optimizer_type],
            "clip_grad": config.train.clip_grad == (arguments.clip_grad or 0),
            **dict.fromkeys(("fp16", "bf16"), config.train.precision == precision),
        }
        for name, same in agree.items():
            if not same and is_stated(arguments, name):
                _log.warning(
                    "%s overrules %s=%r.", arguments.deepspeed_config, name, getattr(arguments, name)
                )
        sizes = (global_batch, arguments.batch_size, arguments.gradient_accumulation_steps)
        for key, size in zip(_BATCH_KEYS, sizes, strict=True):
            if self._file.value(key) not in (None, size):
                _log.warning(
                    "%s is %d by Trainer's arguments, whatever %s says.",
                    key,
                    size,
                    arguments.deepspeed_config,
                )

    def backend(self, optimizer: Any, find_unused: bool) -> BackendSpec:
        changes: dict[str, Any] = {}
        if self._backend == "fsdp":
            changes = {"fp16": Fp16Config(loss_scale=_BMTRAIN_LOSS_SCALE)}
        if isinstance(optimizer, FP16_Optimizer):
            changes = {"precision": "fp16", "fp16": _scaling_of(optimizer)}
        return BackendSpec.of(self._config, find_unused=find_unused, **changes)

    def training(self, model: nn.Module, optimizer: Any, scheduler: Any, adam: AdamKernel) -> UserOptimizer:
        arguments, config = self._arguments, self._config
        own = optimizer.optimizer if isinstance(optimizer, FP16_Optimizer) else optimizer
        if own is None:
            betas = config.optim.betas if "betas" in config.optim.model_fields_set else _BETAS
            own = optimizer_over(
                get_optimizer_param_groups(model), config.optim.model_copy(update={"betas": betas}), adam
            )
        if optimizer is not None and is_stated(arguments, "lr") and (scheduler or not arguments.warm_up):
            _log.warning("lr has no effect, since the optimizer is given and there is no default schedule.")
        if scheduler is not None:
            return UserOptimizer(model, own, scheduler)
        rates = [float(group.setdefault("initial_lr", group["lr"])) for group in own.param_groups]
        stated = optimizer is None or is_stated(arguments, "lr")
        schedule = self._schedule(config.optim.lr if stated else rates[0])
        return UserOptimizer(model, own, schedule and _Proportional(own, schedule))

    def _schedule(self, peak: float) -> AnnealingLR | None:
        groups = SimpleNamespace(param_groups=[])  # The schedule only computes the rate, and sets none.
        warm_up = int(self._arguments.warm_up * self._steps)
        if self._file.value("scheduler.type"):
            return build_schedule(groups, self._config.optim, self._steps)
        if not self._arguments.warm_up:
            return None
        if self._backend == "fsdp":  # Noam's.
            warm_up = max(1, warm_up)
            return AnnealingLR(groups, peak / math.sqrt(warm_up), warm_up, 0, "inverse_sqrt", 0, 0.0)
        return AnnealingLR(groups, peak, warm_up, self._steps, "cosine", decay_ratio=0.1)


def _scaling_of(optimizer: FP16_Optimizer) -> Fp16Config:
    if not isinstance(scaler := optimizer.loss_scaler, DynamicLossScaler):
        return Fp16Config(loss_scale=scaler.loss_scale)
    return Fp16Config(
        initial_scale=max(scaler.min_scale, min(scaler.loss_scale, Fp16Config().initial_scale)),
        min_scale=scaler.min_scale,
        window=scaler.scale_window,
        hysteresis=scaler.delayed_shift,
    )
