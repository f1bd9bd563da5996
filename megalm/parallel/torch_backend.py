"""The step of the default backend and of FSDP, whose optimizers work on plain local tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import Tensor, nn

import mpu
from fp16 import FP16_Optimizer, GradientBuckets
from megalm.contracts import Batch, LocalShard, LossSums, Recount, Shard
from megalm.optim import start_state
from megalm.parallel.base import BaseBackend, Recipe, nearest_nonfinite
from megalm.parallel.pipeline import Pipeline, Staged
from megalm.parallel.replicas import share_replicated_gradients, sum_gradients
from megalm.parallel.state import NamedState, Stored
from megalm.runtime.timers import PhaseTimers


class TorchBackend(BaseBackend):
    """The base of DDP and FSDP. `before_update(loss_scale)` may add to the reduced gradients of the `trained` shards.

    In a pipeline, the model must be `Staged`, and the hidden states between its stages have the type `dtype`.
    """

    def __init__(
        self,
        model: nn.Module,
        local_shards: Sequence[LocalShard],
        recipe: Recipe,
        device: torch.device,
        timers: PhaseTimers,
        dtype: torch.dtype = torch.float32,
        buckets: GradientBuckets | None = None,
    ) -> None:
        self._pipeline = None
        if mpu.get_pipeline_parallel_world_size() > 1:
            self._pipeline = Pipeline(cast(Staged, model), self._forward, dtype, device, timers, buckets)
        self.trained = [local for local in local_shards if local.tensor.requires_grad]
        self.before_update: Callable[[float], None] = lambda loss_scale: None
        optimizer = recipe.optimizer(self.trained)
        start_state(optimizer)
        groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
        entries = [Stored(local, local.tensor, groups.get(local.tensor, {})) for local in local_shards]
        super().__init__(model, NamedState(optimizer, entries), recipe, device, timers)
        # Even at a loss scale of 1, this skips steps whose gradients are not finite.
        self._optimizer = FP16_Optimizer(optimizer, masters=buckets)
        self._optimizer.loss_scaler = self._scaler

    def _clear_gradients(self) -> None:
        raise NotImplementedError

    def _micro_step(self, last: bool) -> AbstractContextManager[None]:
        """A context around one forward and backward pass, or around all of a pipeline's."""
        raise NotImplementedError

    def _finish_reduction(self) -> None:
        """After the last pass, give the local shards their gradients, summed over the data-parallel ranks."""
        raise NotImplementedError

    def _forward(self, batch: Batch, loss_sums: LossSums) -> Tensor:
        raise NotImplementedError

    def step(
        self,
        batches: Sequence[Batch],
        loss_sums: LossSums,
        factors: Tensor,
        skip: Tensor,
        recount: Recount = lambda: None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        self._set_training(True)
        # The loss scale goes in as part of a tensor, so that a CUDA graph follows its changes.
        sums = self._accumulate(batches, loss_sums, factors * self._scaler.loss_scale)
        local_shards = self._state.local_shards
        with self._timers.phase("optimizer"):
            if self._device.type != "cpu":
                share_replicated_gradients(local_shards)
            if (factor := recount()) is not None:
                skip = skip | (factor == 0)
                if grads := [local.tensor.grad for local in self.trained if local.tensor.grad is not None]:
                    torch._foreach_mul_(grads, factor.to(grads[0].device))
            self.before_update(self._scaler.loss_scale)
            skip = skip.to(local_shards[0].tensor.device)  # The host, if they are offloaded.
            norm, overflow = self._optimizer.clip_and_step(self._recipe.clip_grad, skip)
        return sums, norm.to(self._device), overflow.to(self._device)

    def differentiate(
        self, batches: Sequence[Batch], loss_sums: LossSums, factors: Tensor, *, training: bool = False
    ) -> list[Shard]:
        """The gradients also stay on the `trained` shards."""
        self._set_training(training)
        self._accumulate(batches, loss_sums, factors * self._cautious_scale)
        for shard in (shards := self.gradients()):
            shard.tensor.div_(self._cautious_scale)
        return shards

    def gradients(self) -> list[Shard]:
        return [
            s
            for local in self.trained
            if local.tensor.grad is not None
            for s in local.shards(local.tensor.grad)
        ]

    def _accumulate(self, batches: Sequence[Batch], loss_sums: LossSums, factors: Tensor) -> Tensor:
        total = self._run_passes(batches, loss_sums, factors)
        with self._timers.phase("backward"):
            self._finish_reduction()
            sum_gradients(self.trained)
        return total

    def _run_passes(self, batches: Sequence[Batch], loss_sums: LossSums, factors: Tensor) -> Tensor:
        self._clear_gradients()
        if self._pipeline is None:
            return self._run_in_turn(batches, loss_sums, factors)
        with self._micro_step(last=True):
            return self._pipeline.accumulate(batches, loss_sums, factors)

    def _run_in_turn(self, batches: Sequence[Batch], loss_sums: LossSums, factors: Tensor) -> Tensor:
        total = torch.zeros_like(factors)
        for number, batch in enumerate(batches, start=1):
            with self._micro_step(last=number == len(batches)):
                total += self._forward_and_backward(batch, loss_sums, factors)
        return total

    def _forward_and_backward(self, batch: Batch, loss_sums: LossSums, factors: Tensor) -> Tensor:
        with self._timers.phase("forward"):
            sums = self._forward(batch, loss_sums)
        with self._timers.phase("backward"):
            sums.backward(factors)
        return sums.detach()

    @torch.no_grad()
    def evaluate(self, batch: Batch, function: LossSums) -> Tensor:
        self._set_training(False)
        return self._pipeline.evaluate(batch, function) if self._pipeline else self._forward(batch, function)

    def nonfinite_gradient(self) -> str | None:
        return nearest_nonfinite({local.name: local.tensor.grad for local in self._state.local_shards})
