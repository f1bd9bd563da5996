"""Pipeline parallelism. Stage n runs on pipeline rank n modulo the number of ranks."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from fp16 import GradientBuckets
from megalm.contracts import Batch, Stage
from megalm.parallel.schedules import Pass, instructions
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import device_for_sizes

Message = dict[str, Tensor]  # The tensors that one stage sends to another.
_Function = Callable[[Any, Batch], Any]  # Such as a task's `loss_sums`. It may only call its model.

_MAX_AXES = 4


class Staged(Protocol):
    """A model that runs one stage when it is called with `stage`. Each but the last returns the next one's input."""

    stages: Sequence[Any]
    schedule: str
    # For each parameter on this rank, the first of the rank's stages to use it.
    first_stages: Mapping[str, int]

    def get_parameter(self, target: str) -> Tensor: ...

    def stage_inputs(self, stage: int, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Message:
        """Allocate the stage's receive buffers, for a call of the model with these arguments."""


class Pipeline:
    """Runs a model's stages over the pipeline group. `run(batch, function)` is how the backend calls the model.

    Receive buffers are allocated for each micro-batch as it comes, so micro-batches may differ in shape. Any
    gradient `buckets` are reduced over the data-parallel ranks while the last passes run.
    """

    def __init__(
        self,
        model: Staged,
        run: Callable[[Batch, _Function], Any],
        dtype: torch.dtype,
        device: torch.device,
        timers: PhaseTimers,
        buckets: GradientBuckets | None = None,
    ) -> None:
        group = mpu.get_pipeline_parallel_group()
        assert group is not None
        self._group, self._device, self._timers = group, device, timers
        self._model, self._run, self._dtype = model, run, dtype
        self._stages, self._buckets = len(model.stages), buckets
        # The backward pass runs through the stages in reverse, so a parameter's first stage completes its gradient.
        self._completed_by: list[set[Tensor]] = [set() for _ in model.stages]
        for name, stage in model.first_stages.items():
            self._completed_by[stage].add(model.get_parameter(name))
        # NCCL connects ranks at their first message, and both must be at it. In a schedule they may not be.
        token = torch.zeros(1, device=device)
        dist.all_reduce(token, group=group)
        self._relay(lambda stage: {"token": token}, lambda stage: {"token": token})

    def _post(self, operation: Callable[..., Any], message: Message, stage: int) -> list[dist.Work]:
        """Start sending to, or receiving from, the rank that has `stage`."""
        if not message:  # While generating, a stage of the encoder has nothing to pass on.
            return []
        peer = dist.get_global_rank(self._group, stage % self._group.size())
        tensors = [message[name].detach().contiguous() for name in sorted(message)]
        return dist.batch_isend_irecv(
            [dist.P2POp(operation, tensor, peer, self._group) for tensor in tensors]
        )

    def _run_stage(self, model: Any, stage: Stage, args: Any, kwargs: Any) -> Any:
        result = model(*args, **kwargs, stage=stage)
        if stage.number + 1 == self._stages:
            return result
        # NCCL would not notice a message of another size, and autocast may leave any dtype.
        expected = self._model.stage_inputs(stage.number + 1, self._dtype, *args, **kwargs)
        assert {name: x.shape for name, x in result.items()} == {
            name: x.shape for name, x in expected.items()
        }
        return {name: x.to(expected[name].dtype) for name, x in result.items()}

    def accumulate(self, batches: Sequence[Batch], loss_sums: _Function, factors: Tensor) -> Tensor:
        """Add the gradients of `loss_sums @ factors` to this rank's parameters. The last rank returns the sums."""
        total = torch.zeros_like(factors)
        rank, ranks = self._group.rank(), self._group.size()
        schedule = list(instructions(self._model.schedule, rank, ranks, self._stages, len(batches)))
        split = {work._replace(kind="backward") for _, work in schedule if work.kind == "weights"}
        while schedule[-1].work.kind == "weights":  # These run together at the end.
            schedule.pop()
        received: dict[Pass, Message] = {}
        results: dict[Pass, Message] = {}
        deferred: dict[Pass, list[mpu.DeferredGradient]] = {}
        # A receive has its pass, and a send None.
        in_flight: deque[tuple[Pass | None, list[dist.Work]]] = deque()

        for verb, work in schedule:
            batch, forward = batches[work.micro_batch], work._replace(kind="forward")
            if verb == "receive" and work.kind == "forward":
                received[work] = self._receive_buffers(work.stage, batch, loss_sums, total)
                in_flight.append((work, self._post(dist.irecv, received[work], work.stage - 1)))
            elif verb == "receive":
                received[work] = {name: x.new_empty(x.shape) for name, x in results[forward].items()}
                in_flight.append((work, self._post(dist.irecv, received[work], work.stage + 1)))
            elif verb == "send" and work.kind == "forward":
                in_flight.append((None, self._post(dist.isend, results[work], work.stage + 1)))
            elif verb == "send":
                inputs = received.pop(forward).items()
                grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in inputs}
                in_flight.append((None, self._post(dist.isend, grads, work.stage - 1)))
            else:
                while any(receiver == work for receiver, _ in in_flight):
                    _wait(in_flight.popleft()[1])
                with self._timers.phase("forward" if work.kind == "forward" else "backward"):
                    if work.kind == "forward":
                        stage = Stage(
                            work.stage, {n: x.requires_grad_() for n, x in received.get(work, {}).items()}
                        )
                        results[work] = self._forward(stage, batch, loss_sums, factors, total)
                    elif work in split:
                        with mpu.defer_weight_gradients() as deferred[forward]:
                            _backward(results.pop(forward), received.pop(work, {}))
                    elif work.kind == "backward":
                        with self._reducing_if_last(work, len(batches)):
                            _backward(results.pop(forward), received.pop(work, {}))
                    else:
                        with self._reducing_if_last(work, len(batches)):
                            for gradient in _drain(deferred.pop(forward)):
                                gradient.add()
        if deferred and self._buckets is not None:
            with self._timers.phase("backward"):
                self._buckets.add_last_gradients(own for rest in deferred.values() for own in _drain(rest))
        for _, requests in in_flight:
            _wait(requests)
        return total

    def _reducing_if_last(self, work: Pass, micro_batches: int) -> AbstractContextManager[None]:
        """If `work` is the last to add to its stage's gradients, their reduction begins while it runs."""
        if self._buckets is None or work.micro_batch + 1 < micro_batches:
            return nullcontext()
        return self._buckets.finishing(self._completed_by[work.stage])

    def _receive_buffers(
        self, stage: int, batch: Batch, loss_sums: _Function, placeholder: Tensor
    ) -> Message:
        """Only the task knows the model's arguments, so it is given a stand-in for the model that records them."""
        buffers: Message = {}

        def record(*args: Any, **kwargs: Any) -> Tensor:
            buffers.update(self._model.stage_inputs(stage, self._dtype, *args, **kwargs))
            return placeholder

        loss_sums(record, batch)
        return buffers

    def _forward(
        self, stage: Stage, batch: Batch, loss_sums: _Function, factors: Tensor, total: Tensor
    ) -> Message:
        """Return the message for the next stage. The last stage adds its sums to `total`, and returns the loss."""
        is_last, message = stage.number + 1 == self._stages, {}

        def call(model: Any, *args: Any, **kwargs: Any) -> Tensor:
            result = self._run_stage(model, stage, args, kwargs)
            if is_last:
                return result
            message.update(result)
            return total  # The task expects sums, and nothing reads them.

        sums = self._run(batch, lambda model, batch: loss_sums(partial(call, model), batch))
        if not is_last:
            return message
        total.add_(sums.detach())
        return {"loss": (sums * factors).sum()}

    def evaluate(self, batch: Batch, function: _Function) -> Any:
        """Call `function(model, batch)` with a stand-in for the model that runs all stages in turn."""

        def whole_model(*args: Any, **kwargs: Any) -> Tensor:
            result = self._relay(
                lambda number: self._model.stage_inputs(number, self._dtype, *args, **kwargs),
                lambda stage: self._run(batch, lambda model, _: self._run_stage(model, stage, args, kwargs)),
            )
            if kwargs.get("labels") is None:
                return self._broadcast_from_last(result)
            # Nobody waits for a loss, so the earlier stages go on to the next batch.
            return torch.zeros((), device=self._device) if result is None else result

        return function(whole_model, batch)

    def _relay(self, allocate: Callable[[int], Message], forward: Callable[[Stage], Any]) -> Any:
        """One forward pass through all stages. The result is None on every rank but the last."""
        for number in range(self._group.rank(), self._stages, self._group.size()):
            received = allocate(number) if number else {}
            if received:
                _wait(self._post(dist.irecv, received, number - 1))
            result = forward(Stage(number, received))
            if number + 1 == self._stages:
                return result
            _wait(self._post(dist.isend, result, number + 1))
        return None

    def _broadcast_from_last(self, result: Tensor | None) -> Tensor:
        last, sizes = self._group.size() - 1, [] if result is None else list(result.shape)
        padded_sizes = sizes + [-1] * (_MAX_AXES - len(sizes))
        shape = torch.tensor(padded_sizes, device=device_for_sizes(self._group, self._device))
        dist.broadcast(shape, group=self._group, group_src=last)
        if result is None:
            result = torch.empty(shape[shape >= 0].tolist(), device=self._device)
        result = result.float().contiguous()
        dist.broadcast(result, group=self._group, group_src=last)
        return result


def _wait(requests: Sequence[dist.Work]) -> None:
    for request in requests:
        request.wait()


def _drain(gradients: list[mpu.DeferredGradient]) -> Iterator[mpu.DeferredGradient]:
    """Empty the list while going through it, so that each gradient's operands are freed once they are used."""
    while gradients:
        yield gradients.pop(0)


def _backward(outputs: Message, grads: Message) -> None:
    if names := [name for name, x in outputs.items() if x.requires_grad]:
        torch.autograd.backward([outputs[name] for name in names], [grads.get(name) for name in names])
