"""The sections that say how a run is spread over ranks. None of them changes the run."""

from itertools import accumulate, pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megalm.config.values import Count, Section, Size, Switch, Text, listed


class ParallelConfig(Section):
    """The layout. The data-parallel size is the number of ranks over `tensor` x `pipeline` x `context`."""

    tensor: Size = 1
    """Ranks that split each layer between them."""
    sequence: bool = False
    """Have those ranks also split the tokens, between the layers' matrix products."""
    pipeline: Size = 1
    """Ranks that each run some of the layers."""
    interleave: Size = 1
    """Stages that each rank of the pipeline has. More leave it less idle, and send more."""
    stage_layers: Annotated[list[Size], BeforeValidator(listed)] = Field(default_factory=list)
    """The layers of each stage, the encoder's first. By default they are dealt out evenly."""
    context: Size = 1
    """Ranks that each take a stretch of every sequence."""
    expert: Size = 1
    """Data-parallel ranks that deal the experts out between them."""
    backend: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    """How the data-parallel ranks share the state and sum their gradients."""
    shard_optimizer: Switch = "auto"
    """Under `ddp`, shard the master weights and the optimizer's state. `auto` does so unless it is 8-bit AdamW."""
    zero: Annotated[Count, Field(ge=1, le=3)] = 2
    """DeepSpeed's ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, and 3 the weights too."""

    @property
    def replica_size(self) -> int:
        """The ranks that work on the same samples."""
        return self.tensor * self.pipeline * self.context

    @property
    def stretches(self) -> int:
        """Into how many each sequence is cut."""
        return self.context * (self.tensor if self.sequence else 1)

    @property
    def stage_count(self) -> int:
        return self.pipeline * self.interleave if self.pipeline > 1 else 1

    def stages(self, layers: int) -> list[range]:
        """The layers of each. Any that are left over go to the middle, since the ends have other work."""
        count = self.stage_count
        larger = [*range(1, count - 1), 0][: layers % count]
        sizes = (count > 1 and self.stage_layers) or [
            layers // count + (number in larger) for number in range(count)
        ]
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def describe(self, ranks: int) -> str:
        parts = [
            f"tensor {self.tensor}" + " (with sequence)" * (self.stretches > self.context),
            *[f"context {self.context}"] * (self.context > 1),
            f"data {ranks // self.replica_size}" + f" (expert {self.expert})" * (self.expert > 1),
            *[f"pipeline {self.pipeline}" + f" ({self.stage_count} stages)" * (self.interleave > 1)]
            * (self.pipeline > 1),
        ]
        return " x ".join(parts)

    def places(self, rank: int, ranks: int) -> dict[str, int]:
        """Where a rank of a job lies on the tensor and data axes, and on the others that are in use."""
        pipeline, group = divmod(rank // self.tensor, ranks // self.tensor // self.pipeline)
        further = {"context": group % self.context, "expert": group % self.expert, "pipeline": pipeline}
        in_use = {axis: place for axis, place in further.items() if getattr(self, axis) > 1}
        return {"tensor": rank % self.tensor, "data": group // self.context, **in_use}


class FsdpConfig(Section):
    """Where `parallel.backend` is fsdp."""

    sharding: Literal["full", "grad_op", "hybrid", "hybrid_grad_op"] = "full"
    """`grad_op` keeps the weights whole during a step. `hybrid` shards within groups, and copies across them."""
    shard_size: Size | None = None
    """Data-parallel ranks in a `hybrid` group. By default those of a host."""
    prefetch: Size = 1
    """Blocks whose weights are gathered ahead of their use."""
    offload: bool = False
    """Keep the weights, gradients and optimizer on the host."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shard_size is not None and not self.sharding.startswith("hybrid"):
            raise ValueError("fsdp.shard_size means nothing unless fsdp.sharding is hybrid")
        return self


class DeepSpeedConfig(Section):
    """Where `parallel.backend` is deepspeed."""

    config: Text | None = None
    """A DeepSpeed JSON file. It supplies what this config leaves out, and may not contradict it."""
    ignore: Annotated[list[Text], BeforeValidator(listed)] = Field(default_factory=list)
    """Keys of that file to read as "auto", such as `gradient_accumulation_steps`."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What stays on the host. The optimizer is then DeepSpeed's CPU Adam. `all` needs ZeRO stage 3."""
    torch_adam: bool = False
    """Run torch's AdamW on the host, which is slower but needs no compiler."""
    recompute: bool = False
    """Recompute each block with DeepSpeed's activation checkpointing."""
