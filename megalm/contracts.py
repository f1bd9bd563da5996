"""What the loop, the tasks, the backends and the checkpoint store agree on."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megalm.runtime.world import World
from mpu import Box

# One micro-batch, on the device.
Batch = dict[str, Tensor]


@dataclass(frozen=True)
class LossTerm:
    """A part of the loss: a sum over the global batch, divided once by the number of things summed.

    It is logged under its name, if it has one, on the steps in which it sums anything.
    """

    name: str
    weight: float = 1.0


class Task(Protocol):
    """What the batch of each step is, and what its loss is. The first term counts the run's tokens."""

    terms: Sequence[LossTerm]

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's slice of the global batch of `step`, from 1. Every rank gets equally many."""

    def evaluation_sets(self, split: str) -> Mapping[str, Iterable[Batch]]:
        """This rank's slice of each source of "valid" or "test", by name."""

    def counts(self, batch: Batch) -> Tensor:
        """How many things each term sums over, and then any other tallies. It needs no forward pass."""

    def late_counts(self) -> Tensor | None:
        """This rank's `counts` of the step, where its passes knew better. All ranks give them, or none.

        It is asked after the last forward pass, and only a task with one term may answer.
        """
        return None

    def summarize(self, tallies: Sequence[int]) -> dict[str, float]:
        """Metrics for a training row, from all `counts` since the last."""
        return {}

    def scores(self, split: str, run: "RunModel", world: World) -> dict[str, float]:
        """Metrics of "valid" or "test" besides the loss, the same on all ranks."""
        return {}

    def loss_sums(self, model: nn.Module, batch: Batch) -> Tensor:
        """Each term's sum [terms]. It changes nothing outside `batch`, and may be run again."""

    def finish_step(self, ran: bool) -> None:
        """Take up what the step's passes left for the next. A step that was left out has not `ran`."""

    def shards(self) -> "list[Shard]":
        """The tensors that one step hands to the next, such as memory. To load them, write to them."""

    def state_dict(self, step: int) -> dict[str, Any]:
        """The data position after `step`, as JSON data that is the same on all ranks."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Shard:
    """A rank's part of one whole tensor. `tensor` is a view of the live state, of the box's size.

    Of the `copies` ranks that hold this same part, this one is number `copy`.
    """

    box: Box
    tensor: Tensor
    copy: int = 0
    copies: int = 1


@dataclass(frozen=True)
class LocalShard:
    """What a rank holds of the parameter `name`. `boxes` place it, and some may be empty.

    `split` says that the tensor group splits it. The other parts lie on the ranks of `groups`.
    Its copies lie on those of `copied_over`, and of the `copies` ranks with this part, this is number `copy`.
    Its gradient is yet to be `summed_over` some of them, after what the backend's wrapper does.
    """

    name: str
    tensor: Tensor
    boxes: tuple[Box, ...]
    split: bool = False
    groups: tuple[ProcessGroup, ...] = ()
    copy: int = 0
    copies: int = 1
    copied_over: tuple[ProcessGroup, ...] = ()
    summed_over: tuple[ProcessGroup, ...] = ()

    def shards(self, values: Tensor, suffix: str = "") -> list[Shard]:
        """The parts of `values`, which is laid out as `tensor` is, under names that end in `suffix`."""
        return [
            Shard(
                replace(box, name=box.name + suffix, local_offset=(0,) * len(box.size)),
                box.of_local(values.detach()),
                self.copy,
                self.copies,
            )
            for box in self.boxes
        ]


@dataclass
class State:
    """Training state with no layout in it: tensors by section and name, and JSON data."""

    shards: dict[str, list[Shard]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)


class Backend(Protocol):
    """Runs a step's micro-batches, and reduces and applies their gradients."""

    @property
    def model(self) -> nn.Module:
        """The module that runs, with its present weights."""

    def step(
        self,
        batches: Sequence[Batch],
        loss_sums: "LossSums",
        factors: Tensor,
        skip: Tensor,
        recount: "Recount" = lambda: None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Clip and apply the gradient of `loss_sums @ factors`, summed over batches and ranks, unless `skip`.

        After the last forward pass, `recount` may give a factor for that gradient. One of 0 skips the step.
        Returns this rank's sums, the gradient's norm and the overflow flag, all on the device.
        """

    def differentiate(
        self, batches: Sequence[Batch], loss_sums: "LossSums", factors: Tensor, *, training: bool = False
    ) -> list[Shard]:
        """This rank's shards of the gradient of `loss_sums @ factors`. Nothing is updated.

        Every rank must call it. With `training` the passes are those of a step, dropout included.
        """

    def forget_graphs(self) -> None:
        """Drop any CUDA graphs, because a pass now launches other kernels."""

    def finish_step(self, overflow: bool, applied: bool) -> None:
        """Move the loss scale and the schedule on, once the host knows how the step went."""

    def evaluate(self, batch: Batch, function: Callable[[nn.Module, Batch], Any]) -> Any:
        """`function(model, batch)`, such as a task's `loss_sums`, with no dropout and no gradient.

        In a pipeline, a loss is 0 on all ranks but the last.
        """

    @property
    def lr(self) -> float:
        """The rate of the next update."""

    @property
    def loss_scale(self) -> float | None:
        """None where the loss is not scaled."""

    @property
    def can_lower_loss_scale(self) -> bool: ...

    def nonfinite_gradient(self) -> str | None:
        """The name of a parameter on this rank whose last gradient is not finite."""

    def drifted_parameter(self) -> str | None:
        """The name of a parameter on this rank whose copies differ between ranks. Every rank must call it."""

    def state(self) -> State:
        """The sections "model" and "optimizer". To load them, write to their tensors and call `adopt`."""

    def gradients(self) -> list[Shard]:
        """Those of the last step that this backend still has, under their weights' names."""
        return []

    def make_optimizer_state(self, saved: Collection[str]) -> None:
        """Have a user's optimizer make the state of these weights, to be overwritten. It may spoil the weights."""

    def adopt(self) -> None:
        """Take up what was written to the tensors of the last `state`. Every rank must call it."""

    def load_values(self, values: Mapping[str, Any]) -> None:
        """Restore `state().values`, after the tensors."""

    def close(self) -> None:
        """Let go of what would outlive this object."""


LossSums = Callable[[nn.Module, Batch], Tensor]
Recount = Callable[[], Tensor | None]
RunModel = Callable[[Batch, Callable[[nn.Module, Batch], Any]], Any]  # Such as `Backend.evaluate`.
