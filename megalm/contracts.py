"""The interfaces between the loop, the tasks, the backends and the checkpoint store."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megalm.runtime.world import World
from mpu import Box

# One micro-batch, on the device.
Batch = dict[str, Tensor]


@dataclass(frozen=True)
class LossTerm:
    """The name and weight of one term of the loss.

    A term is summed over the global batch and divided once by its count. It is logged as `loss/NAME`.
    """

    name: str
    weight: float = 1.0


class Extension:
    """What a model converter and a loss term share: the config keys that turn it on, and what it cannot run under."""

    config: Any
    keys: Sequence[str] = ()

    unsupported: dict[str, str] = {}  # noqa: RUF012
    """For each setting that it cannot run under, such as "parallel.pipeline", the reason that the user is given."""

    @cached_property
    def key(self) -> str:
        """The first of `keys` that the config sets, or "" if the extension is off."""
        for key in self.keys:
            section, name = key.split(".")
            values = getattr(self.config, section, self.config)  # A converter has only the model section.
            if getattr(values, name):
                return key
        return ""


class Stage(NamedTuple):
    """A pipeline stage by its number, with the tensors that it has received from the stage before."""

    number: int = 0
    received: Mapping[str, Tensor] = MappingProxyType({})


class Task(Protocol):
    """Says what the batch of each step is, and what its loss terms are. The first term counts the run's tokens."""

    terms: Sequence[LossTerm]

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's micro-batches of `step`, counted from 1. Every rank gets equally many."""

    def evaluation_sets(self, split: str) -> Mapping[str, Iterable[Batch]]:
        """This rank's batches of each source of "valid" or "test", by the source's name."""

    def counts(self, batch: Batch) -> Tensor:
        """The count by which each term is divided, followed by any tallies for the log. It needs no forward pass.

        For a batch of `evaluation_sets`, a second count is the bytes of text, whose loss is the second of `loss_sums`.
        """

    def late_counts(self) -> Tensor | None:
        """This rank's corrected `counts`, if only the forward passes could tell them. All ranks give them, or none.

        It is called after the step's last forward pass, and only a task with one term may answer.
        """
        return None

    def summarize(self, tallies: Sequence[int]) -> dict[str, float]:
        """Turn the sum of all `counts` since the last log line into metrics."""
        return {}

    def scores(self, split: str, run: "RunModel", world: World) -> dict[str, float]:
        """Further metrics of "valid" or "test", such as BLEU. They are the same on all ranks."""
        return {}

    def loss_sums(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run the forward pass and return each term's sum, as [terms].

        Outside `batch`, it changes only the sums of the present step's statistics.
        """

    def finish_step(self, ran: bool) -> None:
        """Carry over what the step's passes left for the next step. `ran` is false if the step was skipped."""

    def after_update(self) -> None:
        """Act on the statistics of a step that was applied, such as the loads of an MoE's experts."""
        return

    def shards(self) -> "list[Shard]":
        """The tensors that carry over between steps, such as Transformer-XL's memory. Loading writes to them."""

    def state_dict(self, step: int) -> dict[str, Any]:
        """The data position after `step`, as JSON data that is the same on all ranks."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Shard:
    """A rank's shard of one named tensor. `tensor` is a view of the live state, and `box` says where it belongs.

    `copies` ranks hold this same shard, and this one is number `copy` among them.
    """

    box: Box
    tensor: Tensor
    copy: int = 0
    copies: int = 1


@dataclass(frozen=True)
class LocalShard:
    """A rank's local shard of the parameter `name`, which may fuse several named tensors.

    boxes: where its elements belong. Some boxes may be empty.
    split: whether it is sharded over the tensor ranks.
    groups: the process groups over which it is sharded.
    copy, copies: this rank's number among the ranks that hold this same shard, and how many those are.
    copied_over: the process groups over which it is replicated.
    summed_over: the groups that must still sum its gradient after the backend's own reduction.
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
        """Cut `values`, which has the layout of `tensor`, into named shards whose names end in `suffix`."""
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
    """The training state in a form that knows no layout: shards of named tensors by section, and JSON data."""

    shards: dict[str, list[Shard]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)


class Backend(Protocol):
    """Runs a step's micro-batches, and reduces and applies their gradients."""

    @property
    def model(self) -> nn.Module:
        """The module that runs, with its current weights."""

    def step(
        self,
        batches: Sequence[Batch],
        loss_sums: "LossSums",
        factors: Tensor,
        skip: Tensor,
        recount: "Recount" = lambda: None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run one optimizer step on the gradient of `loss_sums @ factors`, summed over micro-batches and ranks.

        Nothing is updated if `skip` is true. After the last forward pass, `recount` may return a further factor for
        the gradient, and a factor of 0 skips the step. Returns this rank's loss sums, the gradient norm and the
        overflow flag, all on the device.
        """

    def differentiate(
        self, batches: Sequence[Batch], loss_sums: "LossSums", factors: Tensor, *, training: bool = False
    ) -> list[Shard]:
        """Return this rank's shards of the gradient of `loss_sums @ factors`, without updating anything.

        Every rank must call it. With `training`, the passes have dropout as in a step.
        """

    def rehearse(self, batch: Batch, loss_sums: "LossSums", factors: Tensor, observe: "Observe") -> None:
        """Run a micro-batch as a step would, without updating anything. Every rank must call it.

        `observe(name, gradient)` gets each parameter's gradient before the data-parallel ranks sum it. It may get
        the same name again, and only the first counts.
        """

    def forget_graphs(self) -> None:
        """Drop any CUDA graphs, because a pass now launches other kernels."""

    def finish_step(self, overflow: bool, applied: bool) -> None:
        """Advance the loss scale and the learning-rate schedule, once the host knows whether the step overflowed."""

    def evaluate(self, batch: Batch, function: Callable[[nn.Module, Batch], Any]) -> Any:
        """Call `function(model, batch)`, such as a task's `loss_sums`, with no dropout and no gradient.

        In a pipeline, a loss is 0 on all ranks but the last.
        """

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""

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
        """The sections "model" and "optimizer". To load them, write to their tensors and then call `adopt`."""

    def gradients(self) -> list[Shard]:
        """The last step's gradients under their weights' names, if the backend keeps them."""
        return []

    def make_optimizer_state(self, saved: Collection[str]) -> None:
        """Have a user's optimizer allocate its state for these weights, for loading. It may change the weights."""

    def adopt(self) -> None:
        """Update the working weights after the tensors of `state` have been written to. Every rank must call it."""

    def load_values(self, values: Mapping[str, Any]) -> None:
        """Restore `state().values`, after the tensors."""

    def close(self) -> None:
        """Release hooks, graphs and other resources that would outlive this object."""


LossSums = Callable[[nn.Module, Batch], Tensor]
Observe = Callable[[str, Tensor], None]
Recount = Callable[[], Tensor | None]
RunModel = Callable[[Batch, Callable[[nn.Module, Batch], Any]], Any]  # Such as `Backend.evaluate`.
