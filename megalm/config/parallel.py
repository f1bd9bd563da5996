"""The sections that say how a run is laid out over ranks. None of them changes the losses."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megalm.config.values import Count, ListOf, Section, Size, Switch, Text


def spelled_out(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a config's or a phase's `parallel: auto` into the section that it stands for."""
    return {**sections, "parallel": {"auto": True}} if sections.get("parallel") == "auto" else dict(sections)


class ParallelConfig(Section):
    """The parallel layout. The data-parallel size is the number of ranks over `tensor` x `pipeline` x `context`."""

    auto: bool = False
    """Take [the planner's first layout](verify-and-plan.md#parallel-auto) for each job's devices. The layout keys that
    the config gives stay fixed. `parallel: auto` is short for this key alone."""
    tensor: Size = 1
    """The tensor-parallel size: how many ranks shard each layer's matrices."""
    sequence: bool = False
    """Turn on sequence parallelism, in which the tensor ranks also shard the tokens in the norms and residuals."""
    pipeline: Size = 1
    """The pipeline-parallel size: how many ranks each run some of the layers."""
    interleave: Size = 1
    """The number of virtual stages on each pipeline rank. More stages make a smaller bubble, but send more."""
    stage_layers: ListOf[Size] = []
    """The number of layers in each pipeline stage, counting the encoder's first. By default the stages get about equal
    work, with the embedding and the loss counted."""
    schedule: Literal["1f1b", "zero_bubble"] = "1f1b"
    """The pipeline's schedule. `zero_bubble` postpones the weights' gradients to fill two thirds of 1F1B's bubble."""
    context: Size = 1
    """The context-parallel size: how many ranks each take a shard of every sequence."""
    context_all_gather: Size | None = None
    """How many of the context ranks all-gather keys and values. The rest of `context` exchanges heads by all-to-all.
    By default, the all-to-all takes as many ranks as the number of heads allows."""
    expert: Size = 1
    """The expert-parallel size: how many data- and context-parallel ranks divide the experts among them."""
    overlap: Switch = "auto"
    """Cut the matmuls of tensor parallelism into pieces, so that their collectives run beside them. `auto` does so on
    GPUs, if each piece has at least 1,024 tokens."""
    backend: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    """The kind of data parallelism: Megatron-style gradient buckets, FSDP2, or DeepSpeed's ZeRO."""
    shard_optimizer: Switch = "auto"
    """Under `ddp`, shard the master weights and the optimizer's state over the data-parallel ranks. `auto` does so for
    every optimizer whose result does not depend on it."""
    zero: Annotated[Count, Field(ge=1, le=3)] = 2
    """DeepSpeed's ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, and 3 the weights too."""

    @property
    def replica_size(self) -> int:
        """The number of ranks that work on the same samples."""
        return self.tensor * self.pipeline * self.context

    @property
    def sequence_ranks(self) -> int:
        """The sequence-parallel size, which is either 1 or the tensor-parallel size."""
        return self.tensor if self.sequence else 1

    @property
    def sequence_shards(self) -> int:
        """The number of shards into which each sequence is cut."""
        return self.context * self.sequence_ranks

    @property
    def stage_count(self) -> int:
        return self.pipeline * self.interleave if self.pipeline > 1 else 1

    def all_gather_ranks(self, heads: int) -> int:
        """The number of context ranks that all-gather keys and values, for a model with that many attention heads."""
        if self.context == 1:
            return 1
        return self.context_all_gather or self.context // math.gcd(self.context, heads // self.tensor)

    def describe(self, ranks: int) -> str:
        parts = [f"tensor {self.tensor}" + (" (with sequence)" if self.sequence_ranks > 1 else "")]
        if self.context > 1:
            gathering = f" (all-gather {self.context_all_gather})" if self.context_all_gather else ""
            parts.append(f"context {self.context}{gathering}")
        parts.append(
            f"data {ranks // self.replica_size}" + (f" (expert {self.expert})" if self.expert > 1 else "")
        )
        if self.pipeline > 1:
            details = [f"{self.stage_count} stages"] if self.interleave > 1 else []
            details += ["zero bubble"] if self.schedule == "zero_bubble" else []
            parts.append(f"pipeline {self.pipeline}" + (f" ({', '.join(details)})" if details else ""))
        return " x ".join(parts)

    def places(self, rank: int, ranks: int) -> dict[str, int]:
        """Where a rank of a job lies on the tensor and data axes, and on the others that are in use."""
        pipeline, group = divmod(rank // self.tensor, ranks // self.tensor // self.pipeline)
        further = {"context": group % self.context, "expert": group % self.expert, "pipeline": pipeline}
        in_use = {axis: place for axis, place in further.items() if getattr(self, axis) > 1}
        return {"tensor": rank % self.tensor, "data": group // self.context, **in_use}


class FsdpConfig(Section):
    """The settings of `parallel.backend: fsdp`."""

    sharding: Literal["full", "grad_op", "hybrid", "hybrid_grad_op"] = "full"
    """`full` reshards a block's weights after each use, and `grad_op` keeps them gathered until the step ends. The
    `hybrid` forms (HSDP) shard within groups of `shard_size` ranks, and replicate across the groups."""
    shard_size: Size | None = None
    """The number of data-parallel ranks in a `hybrid` shard group. By default it is those of one host."""
    prefetch: Size = 1
    """How many blocks ahead the weights are all-gathered."""
    offload: bool = False
    """Offload the weights, the gradients and the optimizer to the CPU."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shard_size is not None and not self.sharding.startswith("hybrid"):
            raise ValueError("fsdp.shard_size means nothing unless fsdp.sharding is hybrid")
        return self


class DeepSpeedConfig(Section):
    """The settings of `parallel.backend: deepspeed`."""

    config: Text | None = None
    """A DeepSpeed JSON file. It supplies the values that this config leaves out, and may not contradict the others."""
    ignore: ListOf[Text] = []
    """The keys of that file to treat as "auto", such as `gradient_accumulation_steps`."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What to offload to the CPU, where DeepSpeed's CPU Adam then runs. `all` adds the weights, and needs ZeRO-3."""
    torch_adam: bool = False
    """With `offload`, use torch's AdamW on the CPU. It is slower than DeepSpeed's, but needs no compiler."""
    recompute: bool = False
    """Recompute each block with DeepSpeed's activation checkpointing."""
