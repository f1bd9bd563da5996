"""The initial values of a model's tensors, as a function of the seed and each tensor's name.

A parameter with a declared initializer is drawn shard by shard. Every other tensor of a user's module gets the value
that its constructor gives it: that module is built again on the CPU, unsharded, from a seed of its own.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.contracts import Shard
from megalm.nn.custom import custom_parts, rebuild
from megalm.nn.initializers import (
    ByRole,
    Constant,
    FromUniform,
    Initializer,
    Normal,
    declared,
    fill_at_once,
    still_follows_declaration,
)
from megalm.runtime import generators
from megalm.runtime.errors import UserError


class InitialValues:
    """It is made from the whole model, before a layout removes other ranks' parameters."""

    def __init__(self, config: ModelConfig, model: nn.Module, stacks: Sequence[Sequence[nn.Module]]) -> None:
        self._config = config
        self._custom = dict(custom_parts(model))
        self._declared: dict[str, Initializer] = {}
        self._depths: dict[str, int] = {}  # The number, from 1, of the block that has the tensor.
        depths = {p: n for blocks in stacks for n, block in enumerate(blocks, 1) for p in block.parameters()}
        for name, placement in mpu.shard_map(model).items():
            path, _, leaf = name.rpartition(".")
            for box in placement.boxes:
                self._depths[box.name] = depths.get(model.get_parameter(name), 1)
                part = box.name.removesuffix(f".{leaf}").rpartition(".")[2]
                if initializer := declared(model.get_submodule(path), leaf, part):
                    self._declared[box.name] = initializer
        for name in mup_output_names(config, self._declared):
            if name.endswith("norm.weight"):
                self._declared[name] = Constant(1 / config.width_ratio - (config.norm == "rms_zero_centered"))
        for module in self._custom.values():
            _refuse_loose_tensors(module)
            _refuse_tied_parameters(module)

    def fill(self, shards: Iterable[Shard], seed: int) -> None:
        built_path, constructed = None, {}
        for shard in shards:
            box = shard.box
            path = next((path for path in self._custom if box.name.startswith(f"{path}.")), None)
            if path != built_path:
                built_path, constructed = path, {} if path is None else self._constructed_values(path, seed)
            if box.name in constructed:
                shard.tensor.copy_(box.of_whole(constructed[box.name]))
            else:
                own = replace(box, local_offset=(0,) * len(box.size))
                normal_ = partial(mpu.keyed_normal_, shard.tensor, own, seed)
                self._draw(shard.tensor, box.shape, self._declared[box.name], self._depths[box.name], normal_)

    def _construct(self, path: str, seed: int) -> nn.Module:
        key = mpu.make_key(seed, path) % 2**62
        depth = next((depth for name, depth in self._depths.items() if name.startswith(f"{path}.")), 1)
        generator = torch.Generator().manual_seed(key + 1)

        def fill(module: nn.Module) -> None:
            for name, placement in mpu.shard_map(module).items():
                for box in placement.boxes:
                    if initializer := declared(module, name, box.name.rpartition(".")[0]):
                        values = box.of_local(module.get_parameter(name).detach())
                        normal_ = partial(values.normal_, 0.0, generator=generator)
                        self._draw(values, box.shape, initializer, depth, normal_)

        token = fill_at_once.set(fill)
        try:
            with generators.preserved(), torch.device("cpu"):
                generators.seed_host(key)
                return rebuild(self._custom[path])
        finally:
            fill_at_once.reset(token)

    def _constructed_values(self, path: str, seed: int) -> dict[str, Tensor]:
        """The unsharded parameters of a user's module, except those that still follow a declared initializer."""
        with mpu.unsharded():
            module = self._construct(path, seed)
        values = {}
        for name, placement in mpu.shard_map(module).items():
            owner, _, leaf = name.rpartition(".")
            for box in placement.boxes:
                full_name = f"{path}.{box.name}"
                is_declared = full_name in self._declared
                if not (is_declared and still_follows_declaration(module.get_submodule(owner), leaf)):
                    values[full_name] = box.of_local(module.get_parameter(name).detach())
        return values

    def set_buffers(self, model: nn.Module, device: torch.device | str, seed: int) -> None:
        for path in self._custom:
            part = model.get_submodule(path)
            if not any(True for _ in part.buffers()):
                continue
            buffers = dict(self._construct(path, seed).named_buffers(remove_duplicate=False))
            if mpu.get_model_parallel_world_size() > 1:
                # Filling a weight shard takes fewer random numbers than in one process, which shifts all later ones.
                with mpu.unsharded():
                    buffers |= saved_buffers(self._construct(path, seed))
            for name, buffer in buffers.items():
                owner, _, leaf = name.rpartition(".")
                setattr(part.get_submodule(owner), leaf, buffer.to(device).contiguous())

    def _draw(
        self,
        values: Tensor,
        shape: tuple[int, ...],
        initializer: Initializer,
        depth: int,
        normal_: Callable[[float], object],
    ) -> None:
        """Fill `values`, a part of a tensor of `shape`. `normal_(std)` fills them from a normal distribution."""
        if isinstance(initializer, Constant):
            values.fill_(initializer.value)
        elif isinstance(initializer, Normal):
            normal_(initializer.std)
        elif isinstance(initializer, FromUniform):
            normal_(1.0)
            values.copy_(initializer.transform(torch.special.ndtr(values.float())))
        elif (std := self._std(initializer, shape)) is not None:
            normal_(std)
        else:  # Xavier's uniform distribution, as the erf of a normal one.
            normal_(math.sqrt(0.5))
            divisor = depth if self._config.init == "depth_scaled_xavier" else 1
            values.erf_().mul_(math.sqrt(6 / sum(shape) / divisor))

    def _std(self, matrix: ByRole, shape: tuple[int, ...]) -> float | None:
        """The std under `model.init`, or None where the distribution is uniform."""
        config, fan_in = self._config, shape[0 if matrix.transposed else 1]
        if config.init in ("scaled", "normal"):
            std = config.init_std / config.width_ratio ** {"table": 0, "head": 1}.get(matrix.role, 0.5)  # muP
            return (
                std / math.sqrt(2 * config.layers)
                if (config.init, matrix.role) == ("scaled", "output")
                else std
            )
        if config.init == "t5":
            if matrix.role == "query" and not config.scale_attention:  # The queries then start smaller.
                return (fan_in * config.head_width) ** -0.5
            return 1.0 if matrix.role == "table" else fan_in**-0.5
        if matrix.role in ("table", "head"):
            return fan_in**-0.5
        return math.sqrt(2 / fan_in) if config.init == "kaiming" else None


def mup_output_names(config: ModelConfig, names: Iterable[str]) -> list[str]:
    """The tensors among `names` through which muP divides the logits by the width.

    That is the output head. A tied head is the token table too, so the norm before it takes its place. Their initial
    values and learning rates are scaled, and not the logits themselves, so the model exports like any other.
    """
    modules = (
        r"(final_norm|mtp\.\d+\.output_norm)\.\w+" if config.tie_embeddings else r"embedding\.head\.weight"
    )
    return [name for name in names if re.fullmatch(modules, name)] if config.mup_base_hidden else []


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a state_dict has, which are those that are persistent and not empty."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and buffer.numel()
    }


def _refuse_loose_tensors(part: nn.Module) -> None:
    for module in part.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise UserError(
                    f"{type(module).__name__}.{name} is a plain tensor, which would never reach the device. Make it "
                    "an nn.Parameter, or register it with register_buffer."
                )


def _refuse_tied_parameters(part: nn.Module) -> None:
    names: dict[nn.Parameter, str] = {}
    for path, module in part.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if (first := names.setdefault(parameter, name)) != name:
                raise UserError(
                    f"{type(part).__name__} has one parameter under the two names {first} and {name}, and sharding "
                    "would untie them. Keep it under one name, and use that twice in `forward`."
                )
