"""The optimizer and the schedule that a config asks for."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from megalm.config import OptimConfig
from megalm.config.registry import explaining_errors, find_part
from megalm.contracts import LocalShard
from megalm.optim.adafactor import Adafactor
from megalm.optim.adamw_rms import RmsAdamW
from megalm.optim.base import Group, ShardAwareOptimizer, adam_state
from megalm.optim.groups import WidthScaling, parameter_groups
from megalm.optim.lamb import Lamb
from megalm.optim.lion import Lion
from megalm.optim.muon import Muon
from megalm.optim.schedule import AnnealingLR
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra
from megalm.runtime.locks import Lock

_log = logging.getLogger(__name__)

_BUILD_SECONDS = 600.0

AdamKernel = Literal["torch", "apex", "deepspeed_cpu"]


def build_optimizer(
    local_shards: Sequence[LocalShard],
    config: OptimConfig,
    *,
    adam: AdamKernel = "torch",
    half: bool = False,
    groups: list[Group] | None = None,
    width: WidthScaling = WidthScaling(),  # noqa: B008
) -> torch.optim.Optimizer:
    """Build the optimizer over `local_shards`. Without `groups`, they follow from the config and `width`.

    `half` lets Muon run its matmuls in bf16.
    """
    groups = groups or parameter_groups(local_shards, config, width)
    lr, moments = config.lr, {"betas": config.betas, "eps": config.eps}
    if config.is_registered:
        factory = find_part("optimizer", config.name, "optim.name").bind(config.options, "optim.options")
        with explaining_errors(factory, "cannot be built"):
            return factory(groups, lr)
    if config.name == "sgd":
        return torch.optim.SGD(groups, lr, config.momentum, fused=True)
    if config.name == "adafactor":
        return Adafactor(groups, local_shards, lr=lr)
    if config.name == "lion":
        return Lion(groups, local_shards, lr=lr, betas=config.betas)
    if config.name == "lamb":
        return Lamb(groups, local_shards, lr=lr, **moments)
    if config.name == "adamw_rms":
        return RmsAdamW(groups, local_shards, lr=lr, **moments)
    if config.name == "muon":
        dtype = "bfloat16" if half else "float32"
        return Muon(groups, local_shards, lr=lr, momentum=config.momentum, dtype=dtype, **moments)
    options: dict[str, Any] = {"lr": lr, **moments}
    if config.name == "adamw_8bit":
        return import_extra("bitsandbytes.optim", "optim.name=adamw_8bit").AdamW8bit(groups, **options)
    if adam == "apex":
        for group in groups:  # Its kernel leaves work undone if the last tensor is empty, as a shard may be.
            group["params"].sort(key=lambda tensor: tensor.numel() > 0)
        return import_extra("apex.optimizers", "train.apex").FusedAdam(groups, adam_w_mode=True, **options)
    if adam == "deepspeed_cpu":
        return _cpu_adam(groups, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


def _cpu_adam(groups: list[Group], **options: Any) -> torch.optim.Optimizer:
    from torch.utils.cpp_extension import _get_build_directory

    kernels = import_extra("deepspeed.ops.adam", "deepspeed.offload")
    folder = Path(_get_build_directory("cpu_adam", verbose=False))
    lock = Lock(folder / "megalm.lock", f"the build of DeepSpeed's CPU Adam in {folder}")
    _wait_for_turn(lock)
    try:
        # torch's own lock is a plain file, which a killed build leaves, and which it waits on for ever.
        (folder / "lock").unlink(missing_ok=True)
        if not any(folder.glob("*.so")):
            _log.info("Building DeepSpeed's CPU Adam, once, in %s. It takes about a minute.", folder)
        return kernels.DeepSpeedCPUAdam(groups, adamw_mode=True, **options)
    finally:
        lock.release()


def _wait_for_turn(lock: Lock) -> None:
    """A thousand ranks may be in the queue, so give up only when one process has kept the lock for too long."""
    while True:
        holder = lock.holder()
        try:
            return lock.acquire(_BUILD_SECONDS)
        except UserError:
            if lock.holder() == holder:
                raise UserError(
                    f"For over {_BUILD_SECONDS:g} s, {holder} has held the lock on {lock.what}. "
                    "End that process, or set TORCH_EXTENSIONS_DIR to another folder."
                ) from None


def start_state(optimizer: Any, tensors: Sequence[tuple[Tensor, Group]] | None = None) -> None:
    """Allocate the state that an optimizer would create at its first step, so that a checkpoint can be read into it.

    `tensors` are pairs of a parameter and its group, by default all of them. An unknown optimizer is left alone.
    """
    kind = type(optimizer).__name__
    for tensor, group in tensors or [(p, own) for own in optimizer.param_groups for p in own["params"]]:
        if (state := optimizer.state[tensor]) or any(map(group.get, ("amsgrad", "capturable", "dampening"))):
            continue
        if isinstance(optimizer, ShardAwareOptimizer):
            state.update(optimizer.first_state(tensor, group))
        elif type(optimizer) is torch.optim.AdamW:
            state.update(adam_state(tensor, tensor.device if group["fused"] else "cpu"))
        elif type(optimizer) is torch.optim.SGD and group["momentum"]:
            state.update(momentum_buffer=torch.zeros_like(tensor))
        elif kind == "AdamW8bit":
            number = [id(own) for own in optimizer.param_groups].index(id(group))
            optimizer.init_state(group, tensor, number, list(map(id, group["params"])).index(id(tensor)))
        elif kind == "DeepSpeedCPUAdam":
            state.update(adam_state(tensor), step=0)
        elif kind == "FusedAdam":  # It counts steps by the group.
            state.update(adam_state(tensor))
            group["step"] = int(state.pop("step"))


def build_schedule(optimizer: Any, config: OptimConfig, steps: int) -> AnnealingLR:
    """Step n gets the learning rate of position n: the peak at `warmup_steps`, and `min_lr` at the last step."""
    end = config.decay_steps or steps
    floor = config.min_lr / config.lr if config.min_lr is not None and config.lr else None
    if floor is None:
        floor = 0.0 if config.schedule in ("linear", "wsd", "inverse_sqrt") else 0.1
    reaches = 0 < config.warmup_from <= config.lr and config.warmup == "linear"
    first = math.ceil(round(config.warmup_from / config.lr * config.warmup_steps, 9)) if reaches else 1
    return AnnealingLR(
        optimizer,
        config.lr,
        config.warmup_steps,
        max(0, end - config.warmup_steps),
        config.schedule,
        last_iter=max(0, first - 1),
        decay_ratio=floor,
        linear_ratio=floor,
        cycles=config.cycles,
        waves=config.waves,
        cooldown_iters=cooldown_length(config, steps),
        log_warmup=config.warmup == "log",
    )


def cooldown_length(config: OptimConfig, steps: int) -> int:
    """The steps over which the wsd schedule falls: by default a tenth of the schedule."""
    return config.cooldown_steps or max(1, int((config.decay_steps or steps) // 10))


def rate_at(config: OptimConfig, steps: int, update: int) -> float:
    schedule = build_schedule(SimpleNamespace(param_groups=[]), config, steps)
    schedule.step(update)
    return schedule.get_lr()
