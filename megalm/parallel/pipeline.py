"""Running a model whose layers lie on several ranks. Stage n is on rank n modulo their number."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.contracts import Batch
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import device_for_sizes

Handed = dict[str, Tensor]  # From one stage to the next.
_Function = Callable[[Any, Batch], Any]  # Such as a task's `loss_sums`. It may only call its model.

_MAX_AXES = 4


class Staged(Protocol):
    """Called with `stage` and `received`, it runs that stage. All but the last return what the next receives."""

    stages: Sequence[Any]

    def stage_inputs(self, stage: int, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Handed:
        """Room for what a call with these arguments has `received`."""


class Pipeline:
    """`run(batch, function)` is the backend's way to call `function(model, batch)`."""

    def __init__(
        self,
        model: Staged,
        run: Callable[[Batch, _Function], Any],
        dtype: torch.dtype,
        device: torch.device,
        timers: PhaseTimers,
    ) -> None:
        group = mpu.get_pipeline_parallel_group()
        assert group is not None
        self.group, self.device, self.timers = group, device, timers
        self.count = len(model.stages)
        self.own = range(group.rank(), self.count, group.size())
        self._model, self._run, self._dtype = model, run, dtype
        self._schedule = functools.lru_cache(16)(self._make_schedule)
        self._connect()

    def _connect(self) -> None:
        """NCCL connects ranks at their first message, and both must be at it. In a schedule they may not be."""
        token = torch.zeros(1, device=self.device)
        dist.all_reduce(token, group=self.group)
        self._relay(lambda number: {"token": token}, lambda number, received: {"token": token})

    def _make_schedule(self, batches: int) -> Any:
        from megalm.parallel.schedules import Schedule  # torch's module takes a second to import.

        return Schedule(self, batches)

    def transfers(self, kind: Callable[..., Any], tensors: Handed, stage: int) -> list[dist.P2POp]:
        """To or from the rank that has `stage`."""
        peer = dist.get_global_rank(self.group, stage % self.group.size())
        return [
            dist.P2POp(kind, tensors[name].detach().contiguous(), peer, self.group)
            for name in sorted(tensors)
        ]

    def _run_stage(self, model: Any, number: int, received: Handed, args: Any, kwargs: Any) -> Any:
        result = model(*args, **kwargs, stage=number, received=received)
        if number + 1 == self.count:
            return result
        # Just as the next stage expects it: NCCL would not notice another size, and autocast may leave any type.
        rooms = self._model.stage_inputs(number + 1, self._dtype, *args, **kwargs)
        assert {name: x.shape for name, x in result.items()} == {name: x.shape for name, x in rooms.items()}
        return {name: x.to(rooms[name].dtype) for name, x in result.items()}

    def accumulate(self, batches: Sequence[Batch], loss_sums: _Function, factors: Tensor) -> Tensor:
        """Add the gradients of `loss_sums @ factors` to this rank's parameters. The last rank returns the sums."""
        total = torch.zeros_like(factors)

        def inputs(number: int, index: int) -> Handed:
            rooms: Handed = {}

            def describe(*args: Any, **kwargs: Any) -> Tensor:
                rooms.update(self._model.stage_inputs(number, self._dtype, *args, **kwargs))
                return total

            loss_sums(describe, batches[index])
            return rooms

        def forward(number: int, index: int, received: Handed) -> Handed:
            handed: Handed = {}

            def call(model: Any, *args: Any, **kwargs: Any) -> Tensor:
                result = self._run_stage(model, number, received, args, kwargs)
                if number + 1 == self.count:
                    return result
                handed.update(result)
                return total

            sums = self._run(
                batches[index], lambda model, batch: loss_sums(functools.partial(call, model), batch)
            )
            if number + 1 < self.count:
                return handed
            total.add_(sums.detach())
            return {"loss": (sums * factors).sum()}

        self._schedule(len(batches)).run(inputs, forward)
        return total

    def evaluate(self, batch: Batch, function: _Function) -> Any:
        """`function` gets something to call as the whole model."""

        def whole_model(*args: Any, **kwargs: Any) -> Tensor:
            result = self._relay(
                lambda number: self._model.stage_inputs(number, self._dtype, *args, **kwargs),
                lambda number, received: self._run(
                    batch, lambda model, _: self._run_stage(model, number, received, args, kwargs)
                ),
            )
            if kwargs.get("labels") is None:
                return self._from_the_last(result)
            # Nobody waits for a loss, so the earlier stages go on to the next batch.
            return torch.zeros((), device=self.device) if result is None else result

        return function(whole_model, batch)

    def _relay(self, inputs: Callable[[int], Handed], forward: Callable[[int, Handed], Any]) -> Any:
        """One pass through all stages. The result is None on all ranks but the last."""

        def transfer(kind: Callable[..., Any], tensors: Handed, stage: int) -> None:
            for each in self.transfers(kind, tensors, stage):
                kind(each.tensor, each.peer, self.group).wait()

        for number in self.own:
            transfer(dist.irecv, received := inputs(number) if number else {}, number - 1)
            result = forward(number, received)
            if number + 1 == self.count:
                return result
            transfer(dist.isend, result, number + 1)
        return None

    def _from_the_last(self, result: Tensor | None) -> Tensor:
        sizes = [] if result is None else list(result.shape)
        shape = torch.tensor(
            sizes + [-1] * (_MAX_AXES - len(sizes)), device=device_for_sizes(self.group, self.device)
        )
        dist.broadcast(shape, group=self.group, group_src=self.group.size() - 1)
        if result is None:
            result = torch.empty(shape[shape >= 0].tolist(), device=self.device)
        dist.broadcast(
            result := result.float().contiguous(), group=self.group, group_src=self.group.size() - 1
        )
        return result
