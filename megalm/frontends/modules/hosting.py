"""A user's module on a backend. DDP trains it in place, and FSDP and DeepSpeed train a twin of it."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.checkpoint import GENERATORS, Checkpoint, describe_layout, generator_shards, load_section
from megalm.contracts import Backend, Shard, State
from megalm.frontends.modules.feeds import Feed
from megalm.frontends.modules.optimizers import UserOptimizer
from megalm.frontends.modules.passes import Forward, mean_loss
from megalm.frontends.modules.task import ModuleTask
from megalm.frontends.modules.usage import UsageCheck
from megalm.frontends.modules.weights import (
    BUFFERS,
    buffer_shards,
    take_from_first,
    weight_shards,
)
from megalm.models import Transformer
from megalm.models.foreign import listed_blocks
from megalm.models.initial import saved_buffers
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import HALF_TYPES
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.training import Callback, Loop, StepResult
from megalm.training.builder import BackendSpec, LoopSpec

_log = logging.getLogger(__name__)


def _prepare(module: nn.Module, backend: str, world: World) -> None:
    """Give every rank the first one's weights, in fp32."""
    for name, layer in module.named_modules():
        if getattr(layer, "sparse", False) is True:
            raise UserError(
                f"{name} has sparse gradients, which cannot be clipped. Build it with sparse=False."
            )
    if any(parameter.dtype in HALF_TYPES.values() for parameter in module.parameters()):
        _log.info("The model's half weights become fp32, in which updates are not rounded away.")
        module.float()
    if backend == "ddp":
        module.to(world.device)
    placements = mpu.shard_map(module)
    take_from_first([*module.parameters(), *module.buffers()], mpu.get_data_parallel_group(), world.device)
    copies = [p for name, p in module.named_parameters() if not placements[name].split]
    take_from_first(copies, mpu.get_model_parallel_group(), world.device)


class Hosted:
    """A script's module on a backend. `write_back` gives the module the trained weights.

    `make_optimizer` is called once the module is on its device. Its state is restored from `optimizer_from`.
    """

    def __init__(
        self,
        module: nn.Module,
        make_optimizer: Callable[[], UserOptimizer],
        spec: BackendSpec,
        world: World,
        timers: PhaseTimers,
        optimizer_from: Checkpoint | None = None,
    ) -> None:
        _prepare(module, spec.name, world)
        self._training = training = make_optimizer()
        training.check(spec.name)
        self.module, self.half = module, HALF_TYPES.get(spec.precision)
        self._world, self._timers = world, timers
        self._placements = mpu.shard_map(module)
        self._set_aside = set(self._placements) - training.trained if spec.name == "deepspeed" else set()
        self.backend = self._build(spec)
        twin, self._usage = self.backend.model, None
        self._in_place = twin is module
        if spec.find_unused and not (self._in_place or isinstance(module, Transformer)) and world.size > 1:
            self._usage = UsageCheck(twin, [*_blocks(twin), twin], world)
        if optimizer_from is not None:
            self._make_optimizer_state(optimizer_from)
        state = self.backend.state()
        for shard in () if self._in_place else state.shards["model"]:
            shard.tensor.copy_(self._part(shard, {}))
        if optimizer_from is not None:
            saved = optimizer_from.entries("optimizer")
            moments = [shard for shard in state.shards["optimizer"] if shard.box.name in saved]
            world.each(lambda: _check_optimizer(optimizer_from, state.shards["optimizer"]))
            world.each(lambda: load_section(optimizer_from, "optimizer", moments))
        self.backend.adopt()

    def _build(self, spec: BackendSpec) -> Backend:
        training, device = self._training, self._world.device
        self._owners = {box.name: (name, box) for name, at in self._placements.items() for box in at.boxes}
        model = self.module if spec.name == "ddp" else _twin(self.module, training.trained, self._set_aside)
        if spec.name == "fsdp" and (scalars := [name for name, p in model.named_parameters() if not p.dim()]):
            raise UserError(f"FSDP cannot shard {scalars[0]}, which has no axis. Give it the shape [1].")
        backend = spec.build(model, _blocks(model), training.place, lambda _: training, device, self._timers)
        if spec.name == "deepspeed":  # It has cast the buffers to half precision, even a table of angles.
            for path, layer in self.module.named_modules():
                for name, buffer in () if _keeps_statistics(layer) else layer.named_buffers(recurse=False):
                    setattr(model.get_submodule(path), name, buffer.to(device, copy=True))
        return backend

    def build_loop(
        self, spec: LoopSpec, forward: Forward, feed: Feed, seed: int, shift: int | None = None
    ) -> Loop:
        """The loop that trains the module by `forward` on the batches of `feed`. `shift` is as in `ModuleTask`."""

        def checked_forward(data: dict[str, Any], model: Any) -> Any:
            output = forward(data, model)
            if self._usage is not None:  # All ranks must train the same parameters.
                self._usage.check(mean_loss(output))
            return output

        task = ModuleTask(self.module, checked_forward, self._world.device, feed, seed, self.half, shift)
        spec = replace(
            spec,
            bookkeeping=[*spec.bookkeeping, _UndoStatistics()],
            callbacks=[*spec.callbacks, _FollowSettings(self._training)],
        )
        return spec.build(task, self.backend, self._world, self._timers)

    def _make_optimizer_state(self, checkpoint: Checkpoint) -> None:
        weights = [(p, p.detach().to("cpu", copy=True)) for p in self.module.parameters()]
        self.backend.make_optimizer_state(
            {name.rpartition(".")[0] for name in checkpoint.entries("optimizer")}
        )
        for parameter, values in weights:
            parameter.detach().copy_(values)

    def _part(self, shard: Shard, instead: Mapping[str, Tensor]) -> Tensor:
        """The view of the module's parameter, or of a tensor `instead` of it, that a backend's shard stands for."""
        name, box = self._owners[shard.box.name]
        local = box.of_local(instead[name] if name in instead else self.module.get_parameter(name).detach())
        spans = zip(shard.box.offset, box.offset, shard.box.size, strict=True)
        return local[tuple(slice(start - first, start - first + size) for start, first, size in spans)]

    def share_buffers(self) -> None:
        """Replicas each follow their own data in such as a batch norm's statistics. The first one's count."""
        buffers = saved_buffers(self.backend.model)
        own = [buffer for name, buffer in buffers.items() if name not in self._set_aside]
        take_from_first(own, mpu.get_data_parallel_group(), self._world.device)
        for name, buffer in () if self._in_place else saved_buffers(self.module).items():
            if not torch.equal(buffer.to(buffers[name]), buffers[name]):  # The twin's may be only half.
                buffer.copy_(buffers[name])

    def write_back(self) -> None:
        self.share_buffers()
        if self._in_place:
            return
        by_owner: dict[str, list[Shard]] = {}
        for shard in self.backend.state().shards["model"]:
            by_owner.setdefault(self._owners[shard.box.name][0], []).append(shard)
        for name, shards in by_owner.items():
            parameter = self.module.get_parameter(name).detach()
            whole = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._world.device)
            for shard in shards:
                self._part(shard, {name: whole}).copy_(shard.tensor)
            dist.all_reduce(whole, group=mpu.get_data_parallel_group())
            parameter.copy_(whole)

    def state(self, loop: Loop, leave_out: Collection[str] = ()) -> State:
        """The loop's, with the buffers and all generators."""
        self.share_buffers()
        state = loop.state()
        if self._set_aside:
            state.shards["model"] += weight_shards(self.module, but=set(self._placements) - self._set_aside)
        state.shards[BUFFERS] = buffer_shards(self.module, self._world)
        state.shards[GENERATORS] = generator_shards(generators.all_states(), self._world)
        sections = {name: shards for name, shards in state.shards.items() if name not in leave_out}
        return State(sections, {**state.values, "layout": describe_layout(self._world)})

    def close(self) -> None:
        self.backend.close()
        if self._in_place:
            self.module.zero_grad()


def _keeps_statistics(layer: nn.Module) -> bool:
    return getattr(layer, "track_running_stats", False)


class _FollowSettings(Callback):
    """Passes on to the backend what a callback has changed in the script's own optimizer."""

    def __init__(self, training: UserOptimizer) -> None:
        self._training = training

    def after_step(self, loop: Loop, result: StepResult) -> None:
        self._training.follow()


class _UndoStatistics(Callback):
    """A skipped update must not leave its NaN in a batch norm."""

    def start(self, loop: Loop) -> None:
        self._layers = list(filter(_keeps_statistics, loop.backend.model.modules()))
        self._kept = [buffer.clone() for buffer in self._buffers()]

    def _buffers(self) -> list[Tensor]:
        return [buffer for layer in self._layers for buffer in layer.buffers(recurse=False)]

    def after_step(self, loop: Loop, result: StepResult) -> None:
        for buffer, kept in zip(self._buffers(), self._kept, strict=True):
            if result.skipped:
                buffer.copy_(kept)
            else:
                kept.copy_(buffer)


def _check_optimizer(checkpoint: Checkpoint, shards: list[Shard]) -> None:
    names = (checkpoint.entries("optimizer"), [shard.box.name for shard in shards])
    saved, own = (sorted({name.rpartition(".")[2] for name in side}) for side in names)
    if saved != own:
        raise UserError(
            f"{checkpoint.path} has the state of another optimizer: {', '.join(saved)}, where this one has "
            f"{', '.join(own) or 'none'}."
        )


def _twin(module: nn.Module, trained: Collection[str], as_buffers: Collection[str]) -> nn.Module:
    """It shares the module's memory until a backend shards it. DeepSpeed gets what is not trained as buffers."""
    memo: dict[int, Any] = {
        id(p): nn.Parameter(p.detach(), name in trained) for name, p in module.named_parameters()
    }
    frozen = {memo[id(module.get_parameter(name))] for name in as_buffers}
    try:
        twin = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise UserError(f"This backend trains a copy of the model, which cannot be copied: {error}") from None
    for layer in twin.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if parameter in frozen:
                delattr(layer, name)
                layer.register_buffer(name, parameter.detach(), persistent=False)
    return twin


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The units that are gathered one at a time."""
    return list(model.all_blocks()) if isinstance(model, Transformer) else listed_blocks(model)
