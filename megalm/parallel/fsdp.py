"""FSDP2: each rank holds some rows of every parameter, and a block's weights are all-gathered only while it runs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.config import FsdpConfig
from megalm.contracts import Batch, LocalShard, LossSums, Observe
from megalm.parallel.base import Recipe, materialize, observing_gradients
from megalm.parallel.state import describe_shard, replica_group
from megalm.parallel.torch_backend import TorchBackend
from megalm.runtime.hardware import HALF_TYPES
from megalm.runtime.timers import PhaseTimers


class FSDPBackend(TorchBackend):
    """Each of `blocks` is an FSDP unit. The rest of the model is one more, so a tied head stays with its embedding.

    It shards over mpu's shard group, and replicates over its replica group. Without `casts`, half precision is left
    to the caller's autocast. Under expert parallelism, a layer's experts are a unit of their own, which is sharded
    over the ranks of the shard group that hold the same experts.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        config: FsdpConfig,
        recipe: Recipe,
        device: torch.device,
        timers: PhaseTimers,
        *,
        casts: bool = True,
    ) -> None:
        placements = mpu.shard_map(model)
        self._keeps_weights = config.sharding.endswith("grad_op")
        self._root: Any = model
        self._units: list[Any] = [*blocks, model]
        half = HALF_TYPES.get(recipe.precision) if casts else None
        experts = {model.get_parameter(name) for name, at in placements.items() if at.expert}
        self._shard(config, half, device, experts)
        materialize(model, torch.device("cpu") if config.offload else device)
        self._sharded: dict[str, Any] = dict(model.named_parameters())
        local_shards = [self._local_shard(name, placement) for name, placement in placements.items()]
        super().__init__(model, local_shards, recipe, device, timers, half or torch.float32)

    def _shard(
        self, config: FsdpConfig, half: torch.dtype | None, device: torch.device, experts: set[nn.Parameter]
    ) -> None:
        from torch.distributed import fsdp

        options: dict[str, Any] = {
            "mp_policy": fsdp.MixedPrecisionPolicy(half, torch.float32),
        }
        if config.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
        *blocks, root = self._units
        units, expert_units = self._units, []
        if experts and (shards := mpu.get_expert_shard_group()) is not None:
            mesh = _mesh(device, shards, mpu.get_expert_replica_group())
            expert_units = _holders(root, experts)
            for unit in expert_units:
                fsdp.fully_shard(unit, mesh=mesh, reshard_after_forward=not self._keeps_weights, **options)
        elif experts:
            options["ignored_params"] = experts
        mesh = _mesh(device, mpu.get_shard_group(), mpu.get_data_parallel_group())
        for unit in units:
            # The backward pass starts where the forward one ends, so the last units would be gathered again.
            reshard = not self._keeps_weights and unit not in units[-2:]
            fsdp.fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, **options)
        self._units = [*expert_units, *units]
        for unit in self._units:
            unit.set_gradient_divide_factor(1.0)  # The loss is divided by its global count already.
            unit.set_force_sum_reduction_for_comms(True)
        if config.prefetch > 1:  # FSDP itself looks one ahead.
            root.set_modules_to_forward_prefetch(blocks[: config.prefetch])
            for number, block in enumerate(blocks):
                block.set_modules_to_forward_prefetch(blocks[number + 1 :][: config.prefetch])
                block.set_modules_to_backward_prefetch(blocks[:number][::-1][: config.prefetch])

    def _local_shard(self, name: str, placement: mpu.Placement) -> LocalShard:
        parameter = self._sharded[name]
        group = mpu.get_expert_shard_group() if placement.expert else mpu.get_shard_group()
        if group is None:  # FSDP leaves these experts alone.
            return describe_shard(name, parameter, placement, replica_group(placement), reduced=False)
        local = parameter.detach().to_local().detach().requires_grad_(parameter.requires_grad)
        rows = math.ceil(len(parameter) / group.size())
        corner = (group.rank() * rows, *[0] * (local.dim() - 1))
        return describe_shard(name, local, placement, mpu.get_replica_group(), corner, sharded_over=group)

    def _clear_gradients(self) -> None:
        self._optimizer.zero_grad()
        for parameter in self._sharded.values():
            parameter.grad = None

    @contextmanager
    def _micro_step(self, last: bool) -> Iterator[None]:
        # Gradients are scattered after every pass, or each rank would have to keep them whole.
        self._root.set_requires_all_reduce(last)
        self._root.set_reshard_after_backward(not self._keeps_weights or (last and self._pipeline is None))
        yield
        if self._pipeline:
            for unit in self._units:
                unit.reshard()

    def _finish_reduction(self) -> None:
        for shard in self._state.local_shards:
            if (sharded := self._sharded[shard.name]) is not shard.tensor:
                shard.tensor.grad = None if sharded.grad is None else sharded.grad.to_local()

    def _forward(self, batch: Batch, loss_sums: LossSums) -> Tensor:
        sums = loss_sums(self.model, batch)
        for unit in self._units if not torch.is_grad_enabled() else ():  # No backward pass will do it.
            unit.reshard()
        return sums

    def rehearse(self, batch: Batch, loss_sums: LossSums, factors: Tensor, observe: Observe) -> None:
        self._set_training(True)
        with observing_gradients(self._unsharded_parameters, observe):
            self._run_passes([batch], loss_sums, factors * self._cautious_scale)

    @cached_property
    def _unsharded_parameters(self) -> dict[str, nn.Parameter]:
        """Those that the passes use. FSDP frees their memory between uses, but keeps the objects."""
        paths = {module: path for path, module in self._root.named_modules()}
        found: dict[str, nn.Parameter] = {}
        for unit in self._units:
            unit.unshard()
            found |= {
                name: own
                for name, own in unit.named_parameters(paths[unit])
                if own is not self._sharded.get(name, own)
            }
            unit.reshard()
        return found


def _holders(module: nn.Module, parameters: set[nn.Parameter]) -> list[Any]:
    """The outermost modules that have some of `parameters`, and no others."""
    own = set(module.parameters())
    if own <= parameters:
        return [module] if own else []
    return [holder for child in module.children() for holder in _holders(child, parameters)]


def _mesh(device: torch.device, shards: dist.ProcessGroup | None, holders: dist.ProcessGroup | None) -> Any:
    """`holders` are all ranks that train the same parameters, and `shards` those of them that shard one copy."""
    from torch.distributed.device_mesh import DeviceMesh

    assert shards is not None and holders is not None
    if (replicas := mpu.get_replica_group()) is None:
        return DeviceMesh.from_group(shards, device.type)
    grid = torch.tensor(dist.get_process_group_ranks(holders), device="cpu").view(
        replicas.size(), shards.size()
    )
    return DeviceMesh.from_group([replicas, shards], device.type, grid, mesh_dim_names=("replica", "shard"))
