"""The default backend: data parallelism as in Megatron-LM, on flat gradient buckets and with a sharded optimizer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from fp16 import BucketMember, GradientBuckets
from megalm.contracts import Batch, LocalShard, LossSums, Observe, State
from megalm.parallel.base import Recipe, materialize
from megalm.parallel.state import describe_shard, replica_group
from megalm.parallel.torch_backend import TorchBackend
from megalm.runtime.cuda_graphs import GraphedFunction, Inputs, count_hooks
from megalm.runtime.hardware import HALF_TYPES
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import device_for_sizes


class DDPBackend(TorchBackend):
    """Every data-parallel rank holds the working weights, in the run's precision, and their fp32 gradients.

    blocks: the modules that wait for their own weights, so that all-gathering the later ones overlaps the forward
        pass. The rest of the model waits at its start.
    last_used: a module that the forward pass uses after the blocks though it is listed before them, such as an
        output head. Its gradient is reduced first.
    shard_optimizer: keep master weights and optimizer state for only this rank's shard of each bucket.
    cuda_graphs: the switch under which each micro-batch is replayed as a CUDA graph.
    """

    _owns_weights = True
    _uses_buckets = True

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: torch.device,
        timers: PhaseTimers,
        *,
        blocks: Sequence[nn.Module] = (),
        last_used: nn.Module | None = None,
        shard_optimizer: bool = False,
        cuda_graphs: mpu.FastPath | None = None,
    ) -> None:
        half = HALF_TYPES.get(recipe.precision) if self._owns_weights else None
        if half:
            model.to(half)
        materialize(model, device)
        placements = mpu.shard_map(model)
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        late = set(last_used.parameters() if last_used else ())
        members = [
            # A tensor that several pipeline stages share must be cut alike on all of them.
            BucketMember(name, own, replica_group(at), (own in in_blocks, own in late, at.pipeline_ranks))
            for name, at in placements.items()
            if (own := model.get_parameter(name)).requires_grad and self._uses_buckets
        ]
        members.sort(key=lambda member: (member.parameter in late, member.parameter in in_blocks))
        self._buckets = GradientBuckets(members, shard=shard_optimizer, direct=self._owns_weights)
        self._buckets.follows_edits = False
        self._frozen: list[tuple[Tensor, Tensor]] = []
        local_shards = [
            self._local_shard(name, model.get_parameter(name), at) for name, at in placements.items()
        ]
        super().__init__(model, local_shards, recipe, device, timers, half or torch.float32, self._buckets)

        outside = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        users = [(model, outside), *((block, list(block.parameters())) for block in blocks)]
        self._hooks = [self._wait_before(module, own) for module, own in users if shard_optimizer]
        self._graphs = GraphedFunction(self._run_captured, cuda_graphs) if cuda_graphs else None
        self._graph_switch, self._replays_graphs = cuda_graphs, False
        self._captured_loss: tuple[LossSums, bool] | None = None

    def _local_shard(self, name: str, parameter: Tensor, placement: mpu.Placement) -> LocalShard:
        replicas = replica_group(placement)
        if not parameter.requires_grad:
            if parameter.dtype in HALF_TYPES.values():  # Checkpoints keep a frozen weight in fp32 too.
                self._frozen.append((parameter, parameter.float()))
                parameter = self._frozen[-1][1]
            return describe_shard(name, parameter, placement, replicas)
        master, rows = self._buckets.master_of(parameter) if self._uses_buckets else (parameter, None)
        if rows is None:
            return describe_shard(name, master, placement, replicas)
        return describe_shard(
            name, master, placement, None, (rows.start, *[0] * (master.dim() - 1)), replicas
        )

    def _wait_before(self, module: nn.Module, parameters: list[nn.Parameter]) -> Any:
        buckets = self._buckets
        return module.register_forward_pre_hook(lambda *_: buckets.wait_for_weights(parameters))

    @property
    def model(self) -> nn.Module:
        """The caller may read or edit the weights between steps, so from now on each step allows for that."""
        self._buckets.follows_edits = True
        self._buckets.wait_for_weights()
        return self._model

    def finish_step(self, overflow: bool, applied: bool) -> None:
        super().finish_step(overflow, applied)
        if self._buckets.follows_edits:
            self._buckets.wait_for_weights()

    def _clear_gradients(self) -> None:
        self._buckets.clear_gradients()
        wanted = self._graph_switch is not None and self._graph_switch.enabled
        # A replay runs no Python, so a step with a callback's hook on any module runs without it.
        self._replays_graphs = wanted and count_hooks(self._model) == len(self._hooks)
        if not self._replays_graphs:
            self.forget_graphs()

    def _micro_step(self, last: bool) -> AbstractContextManager[None]:
        # A pipeline itself tells the buckets which passes are the last, and a replayed graph runs no hooks.
        return self._buckets.accumulating(last and self._pipeline is None and not self._replays_graphs)

    def _finish_reduction(self) -> None:
        self._buckets.take_gradients(last=True)

    def _forward(self, batch: Batch, loss_sums: LossSums) -> Tensor:
        return loss_sums(self._model, batch)

    def _forward_and_backward(self, batch: Batch, loss_sums: LossSums, factors: Tensor) -> Tensor:
        if self._graphs is None or not self._replays_graphs:
            return super()._forward_and_backward(batch, loss_sums, factors)
        if self._captured_loss != (wanted := (loss_sums, self._model.training)):
            self._captured_loss = wanted
            self._graphs.reset()
        self._buckets.wait_for_weights()
        with self._timers.phase("forward_backward"):
            return self._graphs({**batch, "loss factors": factors})

    def _run_captured(self, inputs: Inputs) -> Tensor:
        assert self._captured_loss is not None
        batch = dict(inputs)
        factors = batch.pop("loss factors")
        sums = self._forward(batch, self._captured_loss[0])
        sums.backward(factors)
        return sums.detach()

    def rehearse(self, batch: Batch, loss_sums: LossSums, factors: Tensor, observe: Observe) -> None:
        self._set_training(True)
        self._buckets.wait_for_weights()
        with self._buckets.without_reduction() as gradients:
            self._run_passes([batch], loss_sums, factors * self._cautious_scale)
        for name, gradient in gradients.items():
            observe(name, gradient)

    def forget_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.reset()

    def state(self) -> State:
        self._buckets.wait_for_weights()
        self._buckets.follow_model()
        return super().state()

    def adopt(self) -> None:
        super().adopt()
        self._buckets.update_model()
        for parameter, master in self._frozen:
            parameter.copy_(master)

    def close(self) -> None:
        self.forget_graphs()
        self._buckets.close()
        for hook in self._hooks:
            hook.remove()


class ModuleDDPBackend(DDPBackend):
    """For a script's own module, which is trained in place: its weights stay fp32, and it runs under autocast.

    All replicas must begin with the same weights. `find_unused` allows for parameters that take no part in a step
    on some ranks. One that takes no part on any gets no gradient, so that it does not decay.
    """

    _owns_weights = False

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: torch.device,
        timers: PhaseTimers,
        *,
        find_unused: bool = False,
    ) -> None:
        self._find_unused = find_unused
        self._replicas = mpu.get_data_parallel_group() if mpu.get_data_parallel_world_size() > 1 else None
        # With no replicas there is nothing to reduce, and autograd's own fp32 gradients save a copy into buckets.
        self._uses_buckets = self._replicas is not None
        super().__init__(model, recipe, device, timers)

    def _clear_gradients(self) -> None:
        if self._replicas is None:
            for shard in self.trained:
                shard.tensor.grad = None
        else:
            super()._clear_gradients()
            self._share_buffers()

    def _share_buffers(self) -> None:
        """As in torch's DDP, each step starts from the first replica's buffers, such as a batch norm's statistics."""
        for dtype in dict.fromkeys(buffer.dtype for buffer in self._model.buffers()):
            buffers = [buffer.data for buffer in self._model.buffers() if buffer.dtype == dtype]
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), group=self._replicas, group_src=0)
            for buffer, values in zip(buffers, flat.split([own.numel() for own in buffers]), strict=True):
                buffer.copy_(values.view_as(buffer))

    def _forward(self, batch: Batch, loss_sums: LossSums) -> Tensor:
        half = HALF_TYPES.get(self._recipe.precision)
        if half is None:
            return loss_sums(self._model, batch)
        with torch.autocast(self._device.type, half):
            return loss_sums(self._model, batch)

    def _finish_reduction(self) -> None:
        if self._replicas is None:
            return
        unused = set(self._buckets.unused_parameters())
        if unused and not self._find_unused:
            name = next(shard.name for shard in self.trained if shard.tensor in unused)
            raise RuntimeError(f"{name} took no part in a step. Allow that with find_unused_parameters=True.")
        super()._finish_reduction()
        used = [shard.tensor not in unused for shard in self.trained]
        if self._find_unused:
            counts = torch.tensor(
                used, dtype=torch.int32, device=device_for_sizes(self._replicas, self._device)
            )
            dist.all_reduce(counts, group=self._replicas)
            used = counts.tolist()
        for shard, count in zip(self.trained, used, strict=True):
            if not count:
                shard.tensor.grad = None
