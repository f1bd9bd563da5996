"""The job to plan, a parallel layout for it, and the part of the model that each rank holds under that layout."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mpu
from megalm.config import Config, ModelConfig, ParallelConfig
from megalm.models import layers_by_parameter, outline, pipeline_ranks, sequence_parallel_parameters
from megalm.nn.embedding import VOCAB_MULTIPLE
from megalm.nn.moe import expert_capacity
from megalm.tools.plan.buckets import Buckets, Member, lay_out_buckets
from megalm.tools.plan.custom_parts import extra_activations, optimizer_bytes
from megalm.training.run import frozen_names


@dataclass(frozen=True)
class Layout:
    """`sharding` is FSDP's, or None for DDP. `shard_size` counts the ranks that share one copy of the weights."""

    devices: int
    parallel: ParallelConfig
    sharding: str | None
    shard_size: int
    micro_batch: int
    recompute: bool | str

    @property
    def replicas(self) -> int:
        return self.devices // self.parallel.replica_size

    @property
    def holders(self) -> int:
        """How many ranks train the same tensors: the data-parallel degree times the context-parallel degree."""
        return self.replicas * self.parallel.context

    @property
    def keeps_weights(self) -> bool:
        return (self.sharding or "").endswith("grad_op")

    def settings(self, config: Config) -> dict[str, Any]:
        """Return the config keys that select this layout. If the batch is sized in tokens, so is the micro-batch."""
        parallel = self.parallel.model_dump(exclude={"zero", "shard_optimizer"})
        return {
            **{f"parallel.{key}": value for key, value in parallel.items()},
            "fsdp.sharding": self.sharding or "full",
            "fsdp.shard_size": self.shard_size if (self.sharding or "").startswith("hybrid") else None,
            "fsdp.offload": False,
            "train.micro_batch": None if config.batch_varies else self.micro_batch,
            "train.micro_tokens": self.micro_batch * config.data.seq_len if config.batch_varies else None,
            "train.recompute": self.recompute,
        }


class Tensors(NamedTuple):
    """A kind of parameter on one rank. `shared` is how many pipeline ranks hold it."""

    block: bool
    last_block: bool
    expert: bool
    partial: bool
    trained: bool
    shared: int


class Layer(NamedTuple):
    """A kind of layer. `weights` counts its elements on one rank, and `active` those that one token uses."""

    config: ModelConfig
    cross: bool
    weights: int
    active: float


@dataclass
class Rank:
    """A pipeline rank, which also stands for later ones with the same contents. `stages` has its stages' layers."""

    number: int
    stages: dict[int, range]
    layers: list[tuple[Layer, int]]
    elements: dict[Tensors, int]
    table: int  # Elements of its shard of the token table.
    embeds: int  # How many stacks, of the encoder and the decoder, begin on this rank.
    has_head: bool
    members: list[Member]  # The parameters in its DDP buckets.

    def __post_init__(self) -> None:
        self.buckets = functools.cache(functools.partial(lay_out_buckets, self.members))
        self.count = functools.cache(self._count)

    def _count(self, **kinds: bool) -> int:
        """Count the elements of the parameters whose `Tensors` have these values."""
        return sum(count for own, count in self.elements.items() if kinds.items() <= own._asdict().items())


class Job:
    """What the planner knows about a config before it chooses a layout. The model's sizes must be resolved."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.model = model = outline(config.model)
        frozen, partial = frozen_names(model), set(sequence_parallel_parameters(model))
        users = layers_by_parameter(model)
        self._parameters = [
            (name, at, frozenset(users[name]), name in partial, at.boxes[0].name not in frozen)
            for name, at in mpu.shard_map(model).items()
        ]
        self._weights = dict(model.named_parameters(remove_duplicate=False))
        self.flops_per_token = model.flops_per_token(config.data.seq_len)
        self.extra_activations = extra_activations(config)
        self.optimizer_bytes = optimizer_bytes(config.optim) if config.optim.is_registered else None
        self.ranks = functools.cache(self._ranks)
        self._owners = functools.cache(self._find_owners)

    def vocabulary_rows(self, tensor: int) -> int:
        return -(-self.model.embedding.vocab_size // (tensor * VOCAB_MULTIPLE)) * VOCAB_MULTIPLE

    def _find_owners(self, stages: tuple[range, ...], pipeline: int) -> dict[frozenset[int], tuple[int, ...]]:
        return {
            layers: pipeline_ranks(set(layers), stages, pipeline)
            for layers in {own[2] for own in self._parameters}
        }

    def _local_shape(self, name: str, at: mpu.Placement, tensor: int, expert: int) -> tuple[int, ...]:
        shape = list(self._weights[name].shape)
        if name.startswith(("embedding.tokens.", "embedding.head.")):
            shape[0] = self.vocabulary_rows(tensor)
        elif at.split:
            ranks = tensor * (expert if ".experts." in at.boxes[0].name else 1)
            layer = self.model.get_submodule(name.rpartition(".")[0])
            by_columns = isinstance(layer, mpu.RowParallelLinear | mpu.ParallelEmbedding)
            shape[-1 if by_columns else 0] //= ranks
        return tuple(shape)

    def _ranks(self, tensor: int, expert: int, pipeline: int, stages: tuple[range, ...]) -> list[Rank]:
        model, owners = self.config.model, self._owners(stages, pipeline)
        elements: list[Counter[Tensors]] = [Counter() for _ in range(pipeline)]
        members: list[list[Member]] = [[] for _ in range(pipeline)]
        heads: list[list[Member]] = [[] for _ in range(pipeline)]
        weights, active = [0] * model.total_layers, [0.0] * model.total_layers
        for name, at, layers, partial, trained in self._parameters:
            shape, routed = self._local_shape(name, at, tensor, expert), ".experts." in at.boxes[0].name
            count, block, sharers = math.prod(shape), "blocks" in name.split("."), owners[layers]
            is_head = name.startswith("embedding.head.")
            kind = (block, is_head, sharers if len(sharers) > 1 else ())
            member = Member(shape, kind, routed and expert > 1, partial, len(sharers))
            if block:
                for layer in layers:
                    weights[layer] += count
                    active[layer] += count * (2 * expert / model.experts if routed else 1)
            for rank in sharers:
                last = block and stages[rank - pipeline][-1] in layers
                elements[rank][Tensors(block, last, member.expert, partial, trained, member.shared)] += count
                if trained:
                    (heads if is_head else members)[rank].append(member)
        in_order = [own + head for own, head in zip(members, heads, strict=True)]
        return list(self._distinct(stages, elements, in_order, weights, active, tensor))

    def _distinct(
        self,
        stages: tuple[range, ...],
        elements: list[Counter[Tensors]],
        members: list[list[Member]],
        weights: list[int],
        active: list[float],
        tensor: int,
    ) -> Iterator[Rank]:
        model, first, seen = self.config.model, self.model.first_layer, set()
        table = self.vocabulary_rows(tensor) * (model.embedding_rank or model.hidden)
        for number, held in enumerate(elements):
            own = dict(list(enumerate(stages))[number :: len(elements)])
            layers = [layer for stage in own.values() for layer in stage]
            embeds, has_head = len({0, first} & set(layers)), model.total_layers - 1 in layers
            stacks = [[layer for layer in layers if (layer >= first) == decodes] for decodes in (False, True)]
            if (kind := (*map(len, stacks), embeds, has_head, *sorted(held.items()))) not in seen:
                seen.add(kind)
                kinds = [
                    (Layer(config, cross, weights[stack[0]], active[stack[0]]), len(stack))
                    for stack, config, cross in zip(
                        stacks, (model.encoder, model), (False, first > 0), strict=True
                    )
                    if stack
                ]
                yield Rank(number, own, kinds, dict(held), table, embeds, has_head, members[number])


class Step:
    """The sizes that the formulas share. Tokens are a micro-batch's, and `number_bytes` are one activation's."""

    def __init__(self, job: Job, layout: Layout, gpu_memory: int | None) -> None:
        config, parallel = job.config, layout.parallel
        self.job, self.layout, self.gpu_memory = job, layout, gpu_memory
        self.on_gpu = gpu_memory is not None
        self.tensor, self.context, self.expert = parallel.tensor, parallel.context, parallel.expert
        self.sequence = parallel.sequence_shards > parallel.context
        rows = -(-config.global_batch // layout.replicas)
        self.rows = min(rows, layout.micro_batch)
        self.passes = -(-rows // self.rows)
        self.full_passes = rows / self.rows  # The last may be smaller.
        self.length, self.hidden = config.data.seq_len, config.model.hidden
        self.tokens = self.rows * self.length // self.context
        self.local_tokens = self.rows * self.length // parallel.sequence_shards
        precision = config.train.precision  # fp8 counts as bf16, and so does `auto` on a GPU.
        self.number_bytes = 4 if precision == "fp32" or (precision == "auto" and not self.on_gpu) else 2
        # Over how many ranks the master weights and the optimizer's state are sharded.
        shards_state = layout.sharding is None and config.shards_optimizer
        self.optimizer_shards = layout.holders if shards_state else layout.shard_size
        self.expert_shards = layout.holders // parallel.expert if shards_state else 1
        stages = tuple(parallel.stages(config.model.total_layers))
        self.stage_count = len(stages)
        self.ranks = job.ranks(self.tensor, self.expert, parallel.pipeline, stages)

    def buckets(self, rank: Rank) -> Buckets:
        return rank.buckets(self.optimizer_shards, self.expert_shards)

    def head_widths(self, config: ModelConfig) -> tuple[int, int]:
        """Return the widths of a rank's queries and keys. Context parallelism repeats KV heads if it has too few."""
        keys = math.lcm(config.kv_head_count // self.tensor, self.context)
        return config.heads // self.tensor * config.head_width, keys * config.head_width

    def slots(self, config: ModelConfig) -> int:
        """Return how many tokens all the experts together have capacity for."""
        return self.rows * config.experts * expert_capacity(self.length, config.experts, training=True)

    def handed(self, first_layer: int) -> float:
        """Return the bytes that a pipeline stage receives, if it begins with `first_layer`."""
        decoder = self.job.model.first_layer
        tokens = self.local_tokens * (first_layer != decoder) + self.tokens * (0 < decoder <= first_layer)
        return tokens * self.hidden * self.number_bytes

    def messages(self, rank: Rank) -> float:
        """Return the bytes that a rank sends along the pipeline for one micro-batch."""
        return sum(
            self.handed(layers.start) * (number > 0)
            + self.handed(layers.stop) * (number + 1 < self.stage_count)
            for number, layers in rank.stages.items()
        )
