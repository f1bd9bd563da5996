"""The initial values of a model's tensors, as a function of the seed and each tensor's name.

A parameter with a declared initializer is drawn shard by shard. Every other tensor of a user's module gets the value
that its constructor gives it: that module is built again on the CPU, unsharded, from a seed of its own.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.contracts import Shard
from megalm.nn.custom import custom_parts, rebuild
from megalm.nn.initializers import ByRole, Constant, Initializer, Normal, declared, still_follows_declaration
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
        for module in self._custom.values():
            _refuse_loose_tensors(module)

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
                self._draw(shard.tensor, box, seed)

    def _construct(self, path: str, seed: int) -> nn.Module:
        with generators.preserved(), torch.device("cpu"):
            generators.seed_host(mpu.make_key(seed, path) % 2**62)
            return rebuild(self._custom[path])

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
            if any(True for _ in part.buffers()):
                for name, buffer in initial_buffers(partial(self._construct, path), seed).items():
                    owner, _, leaf = name.rpartition(".")
                    setattr(part.get_submodule(owner), leaf, buffer.to(device).contiguous())

    def _draw(self, shard: Tensor, box: mpu.Box, seed: int) -> None:
        box = mpu.Box(box.name, box.shape, box.offset, box.size, (0,) * len(box.size))
        initializer = self._declared[box.name]
        if isinstance(initializer, Constant):
            shard.fill_(initializer.value)
        elif isinstance(initializer, Normal):
            mpu.keyed_normal_(shard, box, seed, initializer.std)
        elif (std := self._std(initializer, box.shape)) is not None:
            mpu.keyed_normal_(shard, box, seed, std)
        else:  # Xavier's uniform distribution, as the erf of a normal one.
            depth = self._depths[box.name] if self._config.init == "depth_scaled_xavier" else 1
            mpu.keyed_normal_(shard, box, seed, math.sqrt(0.5))
            shard.erf_().mul_(math.sqrt(6 / sum(box.shape) / depth))

    def _std(self, matrix: ByRole, shape: tuple[int, ...]) -> float | None:
        """The std under `model.init`, or None where the distribution is uniform."""
        config, fan_in = self._config, shape[0 if matrix.transposed else 1]
        if config.init == "scaled" and matrix.role == "output":
            return config.init_std / math.sqrt(2 * config.layers)
        if config.init in ("scaled", "normal"):
            return config.init_std
        if config.init == "t5":
            if matrix.role == "query" and not config.scale_attention:  # The queries then start smaller.
                return (fan_in * config.head_width) ** -0.5
            return 1.0 if matrix.role == "table" else fan_in**-0.5
        if matrix.role in ("table", "head"):
            return fan_in**-0.5
        return math.sqrt(2 / fan_in) if config.init == "kaiming" else None


def initial_buffers(construct: Callable[[int], nn.Module], seed: int) -> dict[str, Tensor]:
    """The buffers that `construct(seed)` makes on this rank. The random ones are those of the unsharded module.

    A constructor that fills a weight shard draws fewer numbers than in one process, which shifts all later draws.
    """
    buffers = dict(construct(seed).named_buffers(remove_duplicate=False))
    if not buffers or mpu.get_model_parallel_world_size() == 1:
        return buffers
    redrawn = construct(seed + 1)
    if random := [name for name, buffer in buffers.items() if not buffer.equal(redrawn.get_buffer(name))]:
        with mpu.unsharded():
            unsharded = construct(seed)
        for name in random:
            if (whole := unsharded.get_buffer(name)).shape == buffers[name].shape:
                buffers[name] = whole
    return buffers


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
