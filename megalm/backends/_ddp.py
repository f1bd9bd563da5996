"""Plain data parallelism: each replica holds its whole shard in fp32, and gradients are summed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import mpu
from megalm import generators
from megalm.backends._base import Recipe, materialize
from megalm.backends._state import hold
from megalm.backends._torch import TorchBackend
from megalm.contracts import Batch, LossSums
from megalm.hardware import HALF_TYPES
from megalm.timers import PhaseTimers


def _sum_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own reduction averages. The loss is divided by its global count already."""
    summing = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return summing.get_future().then(lambda done: done.value()[0])


class _Wrapper(DistributedDataParallel):
    def __getattr__(self, name: str) -> Any:
        """It shows the model's plain attributes, such as a config. A call around it would sum no gradients."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module" or callable(value := getattr(self.module, name)):
                raise
            return value


class DDPBackend(TorchBackend):
    """On torch's DistributedDataParallel. A model that has weights keeps them: all replicas need the same.

    `find_unused` allows for parameters that take no part in some passes.
    """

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
        materialize(model, device)
        group, placements = mpu.get_data_parallel_group(), mpu.shard_map(model)
        # DDP expects each forward pass to be followed by its backward pass, which a pipeline does not do.
        wrapped = mpu.get_data_parallel_world_size() > 1 and mpu.get_pipeline_parallel_world_size() == 1
        wrapped &= any(
            model.get_parameter(name).requires_grad for name, at in placements.items() if not at.expert
        )
        holdings = [
            hold(name, model.get_parameter(name), at, group, wrapped=wrapped)
            for name, at in placements.items()
        ]
        super().__init__(model, holdings, recipe, device, timers)
        self._ddp: DistributedDataParallel | None = None
        # Two numbers add alike in any order.
        self._buckets_settled = not wrapped or find_unused or mpu.get_data_parallel_world_size() <= 2
        if wrapped:
            if experts := [name for name, at in placements.items() if at.expert]:
                _Wrapper._set_params_and_buffers_to_ignore_for_model(model, experts)
            self._ddp = _Wrapper(
                model,
                process_group=group,
                init_sync=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=find_unused,
            )
            self._ddp.register_comm_hook(group, _sum_bucket)

    def _accumulate(self, batches: Sequence[Batch], loss_sums: LossSums, factors: Tensor) -> Tensor:
        # DDP regroups its buckets after its first pass, which changes the order of the sums. Spending that
        # pass on a throwaway makes a resumed run's first step equal the unbroken run's.
        if not self._buckets_settled:
            self._buckets_settled = True
            buffers = [buffer.clone() for buffer in self.model.buffers()]
            with generators.preserved():
                super()._accumulate(batches[:1], loss_sums, factors)
            for buffer, before in zip(self.model.buffers(), buffers, strict=True):
                buffer.copy_(before)
        return super()._accumulate(batches, loss_sums, factors)

    def _clear_gradients(self) -> None:
        # Under DDP they are views of its buckets, and worth keeping. But zeros would let an unused weight decay.
        self._optimizer.zero_grad(set_to_none=self._ddp is None or self._find_unused)

    def _micro_step(self, last: bool) -> AbstractContextManager[None]:
        return nullcontext() if last or self._ddp is None else self._ddp.no_sync()

    def _forward(self, batch: Batch, loss_sums: LossSums) -> Tensor:
        half = HALF_TYPES.get(self._recipe.precision)
        with torch.autocast(self._device.type, half) if half else nullcontext():
            return loss_sums(
                self._ddp if self._ddp is not None and torch.is_grad_enabled() else self.model, batch
            )
