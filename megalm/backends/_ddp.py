"""Plain data parallelism: each replica holds its whole shard in fp32, and gradients are summed."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import mpu
from fp16 import FP16_Optimizer
from megalm.backends._replicas import find_drift, share_replicated_gradients
from megalm.config import Fp16Config
from megalm.contracts import Batch, LossSums, Shard, State
from megalm.optim import AnnealingLR
from megalm.timers import PhaseTimers

_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def _sum_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own reduction averages. The loss is divided by its global count already."""
    summing = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return summing.get_future().then(lambda done: done.value()[0])


def _with_loss_scaling(optimizer: torch.optim.Optimizer, config: Fp16Config | None) -> FP16_Optimizer:
    if config is None:
        return FP16_Optimizer(optimizer)  # At scale 1 it still skips non-finite steps.
    if config.loss_scale is not None:
        return FP16_Optimizer(optimizer, config.loss_scale)
    arguments = {
        "init_scale": config.initial_scale,
        "min_scale": config.min_scale,
        "scale_window": config.window,
        "delayed_shift": config.hysteresis,
    }
    return FP16_Optimizer(optimizer, dynamic_loss_scale=True, dynamic_loss_args=arguments)


class DDPBackend:
    """A `Backend` on torch's DistributedDataParallel. All replicas must start with equal weights."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        schedule: AnnealingLR,
        timers: PhaseTimers,
        *,
        precision: str = "fp32",
        fp16: Fp16Config | None = None,
        clip_grad: float = 0.0,
    ) -> None:
        self.model = model
        self._schedule = schedule
        self._timers = timers
        self._clip_grad = clip_grad
        self._autocast_type = _AUTOCAST_TYPES[precision]
        self._scaled = precision == "fp16"
        self._optimizer = _with_loss_scaling(optimizer, (fp16 or Fp16Config()) if self._scaled else None)
        self._parameters = dict(model.named_parameters())
        self._device = next(model.parameters()).device
        self._ddp: DistributedDataParallel | None = None
        self._buckets_settled = mpu.get_data_parallel_world_size() <= 2  # Two numbers add alike in any order.
        if mpu.get_data_parallel_world_size() > 1:
            group = mpu.get_data_parallel_group()
            self._ddp = DistributedDataParallel(
                model, process_group=group, init_sync=False, gradient_as_bucket_view=True
            )
            self._ddp.register_comm_hook(group, _sum_bucket)

    def accumulate(self, batches: Sequence[Batch], loss_sums: LossSums, factors: Tensor) -> Tensor:
        if not self._buckets_settled:
            self._settle_buckets(batches[0], loss_sums, factors)
        if not self.model.training:
            self.model.train()
        # Under DDP the gradients are views of its buckets, and worth keeping.
        self._optimizer.zero_grad(set_to_none=self._ddp is None)
        total = torch.zeros_like(factors)
        for number, batch in enumerate(batches, start=1):
            with self._ddp.no_sync() if self._ddp is not None and number < len(batches) else nullcontext():
                with self._timers.phase("forward"), self._autocast():
                    sums = loss_sums(self.model if self._ddp is None else self._ddp, batch)
                with self._timers.phase("backward"):
                    self._optimizer.backward((sums * factors).sum(), update_master_grads=False)
            total += sums.detach()
        return total

    def _settle_buckets(self, batch: Batch, loss_sums: LossSums, factors: Tensor) -> None:
        """DDP regroups its buckets after its first pass, which changes the order of the sums.

        Spending that pass on a throwaway makes a resumed run's first step equal the unbroken run's.
        """
        self._buckets_settled = True
        generators, streams = mpu.get_rng_state(), mpu.get_rng_tracker().get_states()
        self.accumulate([batch], loss_sums, factors)
        mpu.set_rng_state(generators)
        mpu.get_rng_tracker().set_states(streams)

    def apply(self, skip: Tensor) -> tuple[Tensor, Tensor]:
        with self._timers.phase("optimizer"):
            if self._device.type != "cpu":
                share_replicated_gradients(self._parameters)
            return self._optimizer.clip_and_step(self._clip_grad, skip)

    def finish_step(self, overflow: bool, applied: bool) -> None:
        self._optimizer.update_scale(overflow)
        if applied:
            self._schedule.step()

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss_sums: LossSums) -> Tensor:
        if self.model.training:
            self.model.eval()
        with self._autocast():
            return loss_sums(self.model, batch)

    def _autocast(self) -> AbstractContextManager[Any]:
        return (
            torch.autocast(self._device.type, self._autocast_type) if self._autocast_type else nullcontext()
        )

    @property
    def lr(self) -> float:
        return self._optimizer.param_groups[0]["lr"]

    @property
    def loss_scale(self) -> float | None:
        return self._optimizer.loss_scale if self._scaled else None

    @property
    def can_lower_loss_scale(self) -> bool:
        return not self._optimizer.loss_scaler.at_floor

    def nonfinite_gradient(self) -> str | None:
        # From the output back, since a NaN spreads that way: the last one is the nearest to its source.
        for name, parameter in reversed(self._parameters.items()):
            if parameter.grad is not None and not parameter.grad.isfinite().all():
                return name
        return None

    def drifted_parameter(self) -> str | None:
        return find_drift(self._parameters)

    def state(self) -> State:
        if not self._optimizer.state:
            self._create_optimizer_state()
        tensor_rank, tensor_size = mpu.get_model_parallel_rank(), mpu.get_model_parallel_world_size()
        per_replica = (mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size())
        everywhere = (per_replica[0] * tensor_size + tensor_rank, per_replica[1] * tensor_size)
        weights, moments = [], []
        for name, placement in mpu.shard_map(self.model).items():
            parameter = self._parameters[name]
            copies = per_replica if placement.split else everywhere
            for box in placement.boxes:
                weights.append(Shard(box, box.of_local(parameter.detach()), *copies))
                for kind, value in self._optimizer.state.get(parameter, {}).items():
                    if value.shape == parameter.shape:
                        moments.append(
                            Shard(replace(box, name=f"{box.name}.{kind}"), box.of_local(value), *copies)
                        )
                    else:  # Such as Adam's count of steps.
                        moments.append(
                            Shard(mpu.Box.whole(f"{box.name}.{kind}", value.shape), value, *everywhere)
                        )
        values = {
            "schedule": self._schedule.state_dict(),
            "loss_scaler": self._optimizer.loss_scaler.state_dict(),
        }
        return State({"model": weights, "optimizer": moments}, values)

    def _create_optimizer_state(self) -> None:
        """torch makes it at the first step, so take a step that is skipped."""
        # The weights stand in for gradients, which a skipped step never touches, so no memory is needed.
        trained = [parameter for parameter in self._parameters.values() if parameter.requires_grad]
        for parameter in trained:
            parameter.grad = parameter.detach()
        self._optimizer.clip_and_step(skip=torch.ones((), dtype=torch.bool, device=self._device))
        self._optimizer.zero_grad()

    def load_values(self, values: Mapping[str, Any]) -> None:
        self._schedule.load_state_dict(values["schedule"])
        self._optimizer.loss_scaler.load_state_dict(values["loss_scaler"])
