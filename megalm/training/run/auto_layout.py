"""`parallel: auto`: the planner's first layout for the devices at hand."""

import logging
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

import mpu
from megalm.config import LAYOUT_KEYS, Config, TrainConfig, as_override, in_phase, nested
from megalm.runtime.errors import UserError
from megalm.runtime.formatting import format_size
from megalm.runtime.hardware import default_device, rated_flops
from megalm.runtime.world import World
from megalm.training.run.origin import open_origin
from megalm.training.run.phases import segments_of
from megalm.training.run.planner import Hardware, Job, gpu_tflops, plan
from megalm.training.run.setup import resolve_model

_log = logging.getLogger(__name__)

Settings = dict[str, Any]  # Config keys such as "parallel.tensor", with their values.


@dataclass(frozen=True)
class Devices:
    """A job's devices. `memory` is the least bytes that one has, and `tflops` a known GPU's bf16 rating."""

    count: int
    per_host: int
    are_gpus: bool
    memory: float
    tflops: float | None = None

    @classmethod
    def like(cls, device: torch.device, count: int, per_host: int) -> "Devices":
        """Devices like this machine's `device`. CPU ranks get equal shares of their host's memory."""
        if device.type != "cuda":
            return cls(count, per_host, False, psutil.virtual_memory().total // per_host)
        rated, memory = rated_flops(device), torch.cuda.get_device_properties(device).total_memory
        return cls(count, per_host, True, memory, rated and rated / 1e12)

    @classmethod
    def expected(cls, count: int, per_host: int | None = None, *, are_local: bool = False) -> "Devices":
        """What a launcher assumes of ranks that have not started: that they are like its own machine.

        A machine without GPUs may be a login node, so it assumes nothing about the memory of other hosts.
        """
        devices = cls.like(default_device(), count, min(count, per_host or count))
        return devices if devices.are_gpus or are_local else replace(devices, memory=math.inf)

    @classmethod
    def of_job(cls, world: World) -> "Devices":
        """Every rank must call it."""
        own = cls.like(world.device, world.size, world.place_among(socket.gethostname()).largest_size)
        return replace(own, memory=min(world.union([int(own.memory)])))

    def hardware(self, config: Config) -> Hardware:
        if not self.are_gpus:
            return Hardware.of_cpu(self.per_host)
        tflops = gpu_tflops(config.train, self.tflops)
        return Hardware(tflops, per_host=self.per_host, gpu_memory=int(self.memory))

    def __str__(self) -> str:
        memory = f" with {format_size(int(self.memory))} each" if math.isfinite(self.memory) else ""
        return f"{self.count:,} {'GPU(s)' if self.are_gpus else 'CPU rank(s)'}{memory}"


def choose_layouts(config: Config, devices: Devices) -> list[Settings]:
    """Return the settings of the chosen layout for each segment of the config's phases, or for the config itself.

    Those of a segment without `parallel: auto` are empty.
    """
    parts, layouts = _parts(config), []
    if not uses_auto(config):
        return [{} for _ in parts]
    with mpu.unsharded():  # The process groups do not exist yet.
        for (phase, _), whole in zip(parts, _with_shapes([own for _, own in parts]), strict=True):
            with in_phase(phase) if phase else nullcontext():
                layouts.append(_first_layout(whole, devices) if whole.parallel.auto else {})
    return layouts


def layouts_of_job(config: Config, world: World) -> list[Settings]:
    """`choose_layouts` for a job's own devices. Every rank must call it, and all get rank 0's choice."""
    if not uses_auto(config):
        return [{} for _ in _parts(config)]
    devices = Devices.of_job(world)
    with world.taking_its_time():
        layouts = world.first(lambda: choose_layouts(config, devices))
    for line in describe_choice(config, devices, layouts):
        _log.info("%s", line)
    return layouts


def with_chosen_layout(config: Config, world: World) -> Config:
    """Settle any `parallel: auto` of a config without phases. Every rank must call it."""
    (layout,) = layouts_of_job(config, world)
    return with_layout(config, layout)


def chosen_configs(config: Config, layouts: Sequence[Settings]) -> list[tuple[str | None, Config]]:
    """Each segment's phase, and its config with its layout."""
    return [
        (phase, with_layout(own, layout))
        for (phase, own), layout in zip(_parts(config), layouts, strict=True)
    ]


def describe_choice(config: Config, devices: Devices, layouts: Sequence[Settings]) -> list[str]:
    lines = [
        f"For {devices}{f' in the phase {phase}' if phase else ''}, parallel: auto chose {describe_layout(own)}"
        for (phase, own), layout in zip(chosen_configs(config, layouts), layouts, strict=True)
        if layout
    ]
    return list(dict.fromkeys(lines))  # The stages of a batch ramp often agree.


def describe_layout(config: Config) -> str:
    """The overrides that give the config's layout. Of the keys that are at their defaults, it has only the backend."""
    return " ".join(
        as_override(f"{section}.{key}", getattr(getattr(config, section), key))
        for section, keys in LAYOUT_KEYS.items()
        for key in keys
        if key == "backend" or config.is_changed(f"{section}.{key}")
    )


def uses_auto(config: Config) -> bool:
    """Whether the config or one of its phases says `parallel: auto`."""
    return any(own.parallel.auto for _, own in _parts(config))


def reopened(config: Config, original: Config) -> Config:
    """Undo `with_layout`: return `config` with the layout keys of the `original` from which it was resolved."""
    if not original.parallel.auto:
        return config
    train_keys = set(LAYOUT_KEYS["train"])
    train = config.train.model_dump(exclude_unset=True, exclude=train_keys)
    train |= original.train.model_dump(exclude_unset=True, include=train_keys)
    sections = {"parallel": original.parallel, "fsdp": original.fsdp, "train": TrainConfig(**train)}
    return config.model_copy(update=sections)


def with_layout(config: Config, settings: Settings) -> Config:
    for section, values in nested(settings).items():
        config = config.replace(section, **values)
    return config


def _parts(config: Config) -> list[tuple[str | None, Config]]:
    """Each segment's phase and config."""
    return [(own.phase, own.config) for own in segments_of(config)] if config.phases else [(None, config)]


def _with_shapes(configs: Sequence[Config]) -> Iterator[Config]:
    """Complete the model's shape in the configs of a run's segments, which all have the same tensors."""
    first = configs[0]
    with open_origin(first, World(alone=True), quick=True) as origin:
        if (
            origin is not None and origin.kind == "resume"
        ):  # It may be from a later phase, with other settings.
            origin = replace(origin, kind="planned")
        shape = resolve_model(first, origin).model
    for config in configs:
        own_keys = {key: value for key, value in config.model if value != getattr(first.model, key)}
        yield config.model_copy(update={"model": shape.model_copy(update=own_keys)})


def _first_layout(config: Config, devices: Devices) -> Settings:
    fixed = config.stated_layout_keys()
    try:
        if not config.data.trains:
            raise UserError("It plans a training step, and this config only scores a model.")
        best = plan(Job(config), devices.count, devices.memory, devices.hardware(config), fixed)[0]
    except UserError as error:
        kept = f" It keeps what the config gives: {', '.join(sorted(fixed))}." if fixed else ""
        raise UserError(f"parallel: auto finds no layout for {devices}. {error}{kept}") from None
    settings = best.layout.settings(config)
    if fixed & {"train.micro_batch", "train.micro_tokens"}:  # The planner has rounded it to whole samples.
        settings |= {f"train.{key}": getattr(config.train, key) for key in ("micro_batch", "micro_tokens")}
    return settings
