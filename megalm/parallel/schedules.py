"""torch's 1F1B and interleaved schedules, on stages that take each micro-batch as it comes.

torch's own stage wants all micro-batches of one shape, and keeps buffers for all of them at once. These
make room for one just before it arrives, so lengths may vary, and they let go of it after its backward pass.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from megalm.runtime.timers import PhaseTimers

_Handed = dict[str, Tensor]


class _Pipeline(Protocol):
    group: dist.ProcessGroup
    device: torch.device
    timers: PhaseTimers
    count: int
    own: range

    def transfers(self, kind: Callable[..., Any], tensors: _Handed, stage: int) -> list[dist.P2POp]: ...


class _Stage(PipelineStage):
    """Micro-batches from number `batches` on only fill the schedule: nothing is run or sent for them."""

    inputs: Callable[[int, int], _Handed]
    forward: Callable[[int, int, _Handed], _Handed]

    def __init__(self, pipeline: _Pipeline, number: int, batches: int) -> None:
        super().__init__(nn.Module(), number, pipeline.count, pipeline.device, group=pipeline.group)
        self._pipeline, self._batches = pipeline, batches
        self._received: dict[int, _Handed] = {}
        self._handed: dict[int, _Handed] = {}
        self._gradients: dict[int, _Handed] = {}

    def get_fwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_first or index >= self._batches:
            return []
        self._received[index] = self.inputs(self.stage_index, index)
        return self._pipeline.transfers(dist.irecv, self._received[index], self.stage_index - 1)

    def forward_one_chunk(self, index: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if index < self._batches:
            received = {
                name: values.requires_grad_() for name, values in self._received.get(index, {}).items()
            }
            with self._pipeline.timers.phase("forward"):
                self._handed[index] = self.forward(self.stage_index, index, received)

    def get_fwd_send_ops(self, index: int) -> list[dist.P2POp]:
        handed = {} if self.is_last else self._handed.get(index, {})
        return self._pipeline.transfers(dist.isend, handed, self.stage_index + 1)

    def get_bwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_last or index >= self._batches:
            return []
        self._gradients[index] = {
            name: values.new_empty(values.shape) for name, values in self._handed[index].items()
        }
        return self._pipeline.transfers(dist.irecv, self._gradients[index], self.stage_index + 1)

    def backward_one_chunk(self, index: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        gradients = self._gradients.pop(index, {})
        if handed := {
            name: values for name, values in self._handed.pop(index, {}).items() if values.requires_grad
        }:
            with self._pipeline.timers.phase("backward"):
                torch.autograd.backward(list(handed.values()), [gradients.get(name) for name in handed])

    def get_bwd_send_ops(self, index: int) -> list[dist.P2POp]:
        received = self._received.pop(index, {})
        gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in received.items()}
        return self._pipeline.transfers(dist.isend, gradients, self.stage_index - 1)


class _OneEach(Schedule1F1B):
    def _initialize_stage(self, *_: Any, **__: Any) -> None:
        """There are no shapes to find, by a trial pass or otherwise."""


class _Interleaved(ScheduleInterleaved1F1B):
    def _initialize_stages(self, *_: Any, **__: Any) -> None:
        """There are no shapes to find, by a trial pass or otherwise."""


class Schedule:
    """For steps of so many micro-batches."""

    def __init__(self, pipeline: _Pipeline, batches: int) -> None:
        ranks = pipeline.group.size()
        self._stages = [_Stage(pipeline, number, batches) for number in pipeline.own]
        options: dict[str, Any] = {"loss_fn": lambda output, target: target, "scale_grads": False}
        self._schedule: Any
        if len(self._stages) == 1:
            self._slots = max(batches, ranks)
            self._schedule = _OneEach(self._stages[0], self._slots, **options)
        else:
            self._slots = -(-batches // ranks) * ranks
            self._schedule = _Interleaved(list(self._stages), self._slots, **options)

    def run(
        self, inputs: Callable[[int, int], _Handed], forward: Callable[[int, int, _Handed], _Handed]
    ) -> None:
        """Both take the numbers of a stage and of a micro-batch. The last stage hands on its "loss"."""
        for stage in self._stages:
            stage.inputs, stage.forward = inputs, forward
        self._schedule.step(target=torch.empty(self._slots, device="meta"), return_outputs=False)
