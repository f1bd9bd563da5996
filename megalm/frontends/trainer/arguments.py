"""Trainer's arguments, in their positional order. docs/trainer.md gives their meaning."""

import argparse
import logging
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from megalm.frontends.modules import OPTIMIZER_TYPES
from megalm.runtime.errors import UserError
from megalm.runtime.timers import PhaseTimers

_log = logging.getLogger(__name__)

Path = str | os.PathLike[str]

BACKENDS = {
    "pytorch": "ddp",
    "pytorchDDP": "ddp",
    "deepspeed": "deepspeed",
    "deepspeed+mpu": "deepspeed",
    "bmtrain": "fsdp",
}
_LAUNCHED = tuple(BACKENDS)[1:]
_USED_ONLY_BY = {
    "pytorch_device": ("pytorch",),
    "deepspeed_config": ("deepspeed", "deepspeed+mpu"),
    **dict.fromkeys(("model_parallel_size", "deepspeed_activation_checkpointing"), ("deepspeed+mpu",)),
    **dict.fromkeys(("num_nodes", "num_gpus", "hostfile", "master_ip", "master_port"), _LAUNCHED),
}
_SIZES = "batch_size gradient_accumulation_steps num_checkpoints num_nodes num_gpus model_parallel_size master_port"
_INTERVALS = ("save_interval", "eval_interval", "log_interval")
_COUNTS = ("epochs", "num_workers", *_INTERVALS)
_MAY_BE_NONE = ("num_workers", "clip_grad", *_INTERVALS)


def lowest_loss(best_score: float, eval_dict: Mapping[str, Any]) -> float:
    return eval_dict["loss"] if eval_dict["loss"] < best_score else best_score


class _DefaultRate(float):
    """It tells the default from the same number, stated."""


class _DefaultName(str):
    """Likewise."""


_RATE, _SCRIPT = _DefaultRate(1e-3), _DefaultName("train.py")


@dataclass(eq=False, repr=False)
class Arguments:
    timers: Any = None
    env_type: str = "pytorch"
    pytorch_device: Any = "cpu"
    experiment_name: str = "glm_large"
    batch_size: int = 1
    gradient_accumulation_steps: int = 1
    weight_decay: float = 0.1
    lr: float = _RATE
    warm_up: float = 0.1
    epochs: int = 0
    save_interval: int | None = 1000
    eval_interval: int | None = 100
    log_interval: int | None = 100
    seed: int = 1234
    fp16: bool = False
    clip_grad: float | None = 1.0
    checkpoint_activations: bool = False
    tokenizer: Any = None
    save_dir: Path | None = "checkpoints"
    save_best: Callable[[Any, dict[str, Any]], Any] | None = lowest_loss
    save_optim: bool = False
    save_rng: bool = False
    load_dir: Path | None = None
    load_type: str = "latest"
    load_optim: bool = False
    load_rng: bool = False
    tensorboard_dir: Path | None = "tensorboard_summary"
    deepspeed_activation_checkpointing: bool = False
    num_checkpoints: int = 1
    master_ip: str = "localhost"
    master_port: int = 17750
    num_nodes: int = 1
    num_gpus: int = 1
    hostfile: Path | None = None
    deepspeed_config: Path | None = None
    model_parallel_size: int = 1
    training_script: Path = _SCRIPT
    optimizer_type: str = "adam"
    extra_args: argparse.ArgumentParser | None = None
    _: KW_ONLY
    bf16: bool = False
    resume: bool = True
    num_workers: int | None = None


def is_stated(arguments: Arguments, name: str) -> bool:
    value, default = getattr(arguments, name), getattr(Arguments, name)
    return value is not default if name in ("lr", "training_script") else value != default


def tensor_size(arguments: Arguments) -> int:
    return arguments.model_parallel_size if arguments.env_type == "deepspeed+mpu" else 1


def check_arguments(arguments: Arguments) -> None:
    def demand(name: str, holds: Any, what: str) -> None:
        if not holds:
            raise UserError(f"{name} is {getattr(arguments, name)!r}, but it must be {what}.")

    choices = {"env_type": BACKENDS, "load_type": ("latest", "best"), "optimizer_type": OPTIMIZER_TYPES}
    for name, allowed in choices.items():
        demand(name, str(getattr(arguments, name)) in allowed, f"one of {', '.join(allowed)}")
    for name in _SIZES.split():
        value = getattr(arguments, name)
        demand(name, isinstance(value, numbers.Integral) and int(value) > 0, "a whole number above 0")
    for name in (*_COUNTS, "clip_grad", "lr", "weight_decay", "warm_up"):
        whole, value = name in _COUNTS, getattr(arguments, name)
        in_range = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        fits = in_range and not (whole and float(value) % 1)
        is_off = value is None and name in _MAY_BE_NONE
        demand(name, fits or is_off, f"a {'whole ' * whole}number of 0 or more")
        if whole and fits:
            setattr(arguments, name, int(value))
    demand("warm_up", arguments.warm_up <= 1, "a share of the updates, from 0 to 1")
    demand("seed", isinstance(arguments.seed, numbers.Integral | None), "a whole number")
    demand("save_best", arguments.save_best is None or callable(arguments.save_best), "a function or None")
    demand("timers", isinstance(arguments.timers, PhaseTimers | None), "None or another Trainer's timers")
    demand("bf16", not (arguments.bf16 and arguments.fp16), "off where fp16 is on")


def warn_of_idle_arguments(arguments: Arguments) -> None:
    """No error, since one script serves several values of env_type."""

    def warn(where: str, *names: str) -> None:
        for name in names:
            if is_stated(arguments, name):
                _log.warning("%s has no effect %s.", name, where)

    for name, users in _USED_ONLY_BY.items():
        if arguments.env_type not in users:
            warn(f"under env_type={arguments.env_type}", name)
    if not arguments.load_dir:
        warn("without load_dir", "load_type", "load_optim", "load_rng", "resume")
    if not arguments.save_dir:
        warn("without save_dir", "save_optim", "save_rng")
    if not arguments.deepspeed_activation_checkpointing:
        warn("without deepspeed_activation_checkpointing", "num_checkpoints")
