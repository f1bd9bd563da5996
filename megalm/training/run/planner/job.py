"""The job to plan, a parallel layout for it, and the part of the model that each rank holds under that layout."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mpu
from megalm.config import LAYOUT_KEYS, Config, ModelConfig, ParallelConfig
from megalm.models import (
    Decoder,
    layers_by_parameter,
    outline,
    pipeline_ranks,
    pipeline_stages,
    sequence_parallel_parameters,
)
from megalm.nn.embedding import VOCAB_MULTIPLE
from megalm.nn.linear_attention import GatedDeltaNet
from megalm.nn.moe import MoE
from megalm.runtime.errors import UserError
from megalm.training.run.fast_path import overlaps_collectives
from megalm.training.run.freezing import frozen_names
from megalm.training.run.planner.buckets import Buckets, Member, lay_out_buckets
from megalm.training.run.planner.custom_parts import extra_activations, optimizer_bytes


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
        parallel = self.parallel.model_dump(include={"auto", *LAYOUT_KEYS["parallel"]})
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


@dataclass(frozen=True)
class Layer:
    """A kind of layer. The fields after `window` are one rank's share."""

    config: ModelConfig = field(compare=False)  # Its stack's.
    cross: bool
    linear: bool  # Whether it has linear attention.
    sparse: bool  # Whether it has an MoE.
    window: int | None
    attention_flops: float = 0  # Of the average token's forward pass, beyond the matmuls with weights.
    weights: int = 0
    routed: int = 0  # Those of the weights that belong to routed experts.
    active: float = 0  # The weights by which the rank multiplies, for each of its tokens.
    projections: int = 0  # Those of the active weights that are matrices outside routed experts.
    operands: int = 0  # The input and output features of those of them that are trained.


class _Block(NamedTuple):
    """One run of a block, unsharded. A block for multi-token prediction has the `number` of the last layer."""

    number: int
    layer: Layer
    parameters: frozenset[str]


class _Parameter(NamedTuple):
    """An unsharded parameter. `layers` need it, and `split_axis` is the axis that the tensor ranks shard."""

    name: str
    shape: tuple[int, ...]
    split_axis: int | None
    layers: frozenset[int]
    in_block: bool
    partial: bool
    trained: bool
    routed_share: float | None  # For routed experts, the fraction of them that one token uses.
    matrices: tuple[tuple[int, ...], ...]  # The shapes of the matrices in it that Muon orthogonalizes.


@dataclass
class Rank:
    """A pipeline rank, which also stands for later ones with the same contents. `stages` has its stages' layers."""

    numbers: list[int]
    stages: dict[int, range]
    layers: list[tuple[Layer, int]]
    elements: dict[Tensors, int]
    table: int  # Elements of its shard of the token table.
    embeds: int  # How many stacks, of the encoder and the decoder, begin on this rank.
    has_head: bool
    mtp_layers: int
    members: list[Member]  # The parameters in its DDP buckets.
    matrices: Counter[tuple[int, ...]]  # Muon's matrices in its stages, counted by their unsharded shape.

    def __post_init__(self) -> None:
        self.buckets = functools.cache(functools.partial(lay_out_buckets, self.members))
        self.count = functools.cache(self._count)
        self.layer_count = sum(count for _, count in self.layers)

    def _count(self, **kinds: bool) -> int:
        """Count the elements of the parameters whose `Tensors` have these values."""
        return sum(count for own, count in self.elements.items() if kinds.items() <= own._asdict().items())


class Job:
    """What the planner knows about a config before it chooses a layout. The model's sizes must be resolved."""

    def __init__(self, config: Config) -> None:
        if config.model.is_wrapped:
            raise UserError(
                "The planner estimates memory and time from megalm's own layers, and transformers runs this model. "
                "Try parallel.backend=ddp or fsdp, with train.micro_batch=auto."
            )
        self.config = config
        self.model = model = outline(config.model)
        self._parameters = list(_parameters(model, config.optim.name == "muon"))
        self._blocks = list(_blocks(model, config.data.seq_len))
        # After each step, all ranks sum each MoE layer's loads and two more statistics in fp64.
        sparse_layers = sum(block.layer.sparse for block in self._blocks)
        self.router_statistics_bytes = 8 * sparse_layers * (config.model.experts + 2)
        self.has_scalars = any(not own.shape for own in self._parameters)
        self.flops_per_token = model.flops_per_token(config.data.seq_len)
        self.extra_activations = extra_activations(config)
        self.optimizer_bytes = optimizer_bytes(config.optim) if config.optim.is_registered else None
        self.ranks = functools.cache(self._ranks)
        self._stages: dict[tuple[int, ...], tuple[range, ...]] = {}
        self._owners = functools.cache(self._find_owners)
        self._shapes = functools.cache(self._local_shapes)
        self._layers = functools.cache(self._local_layers)

    def stages(self, parallel: ParallelConfig) -> tuple[range, ...]:
        if (key := (parallel.stage_count, *parallel.stage_layers)) not in self._stages:
            self._stages[key] = tuple(pipeline_stages(self.model, parallel, self.config.data.seq_len))
        return self._stages[key]

    def vocabulary_rows(self, tensor: int) -> int:
        return -(-self.model.embedding.vocab_size // (tensor * VOCAB_MULTIPLE)) * VOCAB_MULTIPLE

    def _find_owners(self, stages: tuple[range, ...], pipeline: int) -> dict[frozenset[int], tuple[int, ...]]:
        return {
            layers: pipeline_ranks(set(layers), stages, pipeline)
            for layers in {own.layers for own in self._parameters}
        }

    def _local_shapes(self, tensor: int, expert: int) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for parameter in self._parameters:
            shape = list(parameter.shape)
            if parameter.name.startswith(("embedding.tokens.", "embedding.head.")):
                shape[0] = self.vocabulary_rows(tensor)
            elif parameter.split_axis is not None:
                shape[parameter.split_axis] //= tensor * (expert if parameter.routed_share else 1)
            shapes[parameter.name] = tuple(shape)
        return shapes

    def _local_layers(self, tensor: int, expert: int) -> list[Layer]:
        """Return one rank's share of each block."""
        shapes, layers = self._shapes(tensor, expert), []
        shares = {own.name: own.routed_share for own in self._parameters}
        trained = {own.name for own in self._parameters if own.trained}
        for block in self._blocks:
            counts = [(math.prod(shapes[name]), shares[name]) for name in sorted(block.parameters)]
            matrices = {name for name in block.parameters if len(shapes[name]) == 2 and not shares[name]}
            layer = replace(
                block.layer,
                attention_flops=block.layer.attention_flops / tensor,
                weights=sum(count for count, _ in counts),
                routed=sum(count for count, share in counts if share),
                # A rank's experts get the tokens of the whole expert group.
                active=sum(count * (share * expert if share else 1) for count, share in counts),
                projections=sum(math.prod(shapes[name]) for name in matrices),
                operands=sum(sum(shapes[name]) for name in matrices & trained),
            )
            layers.append(layer)
        return layers

    def _ranks(self, tensor: int, expert: int, pipeline: int, stages: tuple[range, ...]) -> list[Rank]:
        owners, shapes = self._owners(stages, pipeline), self._shapes(tensor, expert)
        last_blocks = {block.number: block.parameters for block in self._blocks}
        elements: list[Counter[Tensors]] = [Counter() for _ in range(pipeline)]
        members: list[list[Member]] = [[] for _ in range(pipeline)]
        heads: list[list[Member]] = [[] for _ in range(pipeline)]
        for name, _, _, layers, block, partial, trained, routed_share, _ in self._parameters:
            shape, sharers, is_head = shapes[name], owners[layers], name.startswith("embedding.head.")
            kind = (block, is_head, sharers if len(sharers) > 1 else ())
            member = Member(shape, kind, bool(routed_share) and expert > 1, partial, len(sharers))
            for rank in sharers:
                last = name in last_blocks[stages[rank - pipeline][-1]]
                tensors = Tensors(block, last, member.expert, partial, trained, member.shared)
                elements[rank][tensors] += math.prod(shape)
                if trained:
                    (heads if is_head else members)[rank].append(member)
        in_order = [own + head for own, head in zip(members, heads, strict=True)]
        return self._distinct(stages, elements, in_order, self._layers(tensor, expert), tensor)

    def _distinct(
        self,
        stages: tuple[range, ...],
        elements: list[Counter[Tensors]],
        members: list[list[Member]],
        layers: list[Layer],
        tensor: int,
    ) -> list[Rank]:
        model, by_kind = self.config.model, dict[object, Rank]()
        table = self.vocabulary_rows(tensor) * (model.embedding_rank or model.hidden)
        for rank, held in enumerate(elements):
            own = dict(list(enumerate(stages))[rank :: len(elements)])
            numbers = {number for stage in own.values() for number in stage}
            embeds, has_head = len({0, self.model.first_layer} & numbers), stages[-1][-1] in numbers
            counts = Counter(
                layer for block, layer in zip(self._blocks, layers, strict=True) if block.number in numbers
            )
            if (
                kind := (frozenset(counts.items()), embeds, has_head, frozenset(held.items()))
            ) not in by_kind:
                kinds, mtp_layers = list(counts.items()), model.mtp_layers * has_head
                matrices = Counter(
                    shape
                    for parameter in self._parameters
                    if parameter.matrices and not parameter.layers.isdisjoint(numbers)
                    for shape in parameter.matrices
                )
                by_kind[kind] = Rank(
                    [], own, kinds, dict(held), table, embeds, has_head, mtp_layers, members[rank], matrices
                )
            by_kind[kind].numbers.append(rank)
        return list(by_kind.values())


def _parameters(model: Decoder, uses_muon: bool) -> Iterator[_Parameter]:
    frozen, partial = frozen_names(model), set(sequence_parallel_parameters(model))
    users = layers_by_parameter(model)
    experts = [module.experts for module in model.modules() if isinstance(module, MoE)]
    shares = {weight: own.uses_per_token for own in experts for weight in own.parameters()}
    for name, at in mpu.shard_map(model).items():
        weight, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        axis = -1 if isinstance(module, mpu.RowParallelLinear | mpu.ParallelEmbedding) else 0
        in_block, trained = "blocks" in name.split("."), at.boxes[0].name not in frozen
        is_orthogonalized = uses_muon and in_block and trained and len(at.boxes[0].shape) == 2
        yield _Parameter(
            name,
            tuple(weight.shape),
            split_axis=axis if at.split else None,
            layers=frozenset(users[name]),
            in_block=in_block,
            partial=name in partial,
            trained=trained,
            routed_share=shares.get(weight),
            matrices=tuple(box.shape for box in at.boxes) if is_orthogonalized else (),
        )


def _blocks(model: Decoder, length: int) -> Iterator[_Block]:
    """Yield the blocks in the order in which they run."""
    names = {weight: name for name, weight in model.named_parameters()}
    for stack in reversed(model.stacks()):
        # The search reads this probability very often, and looking up the family's default is slow.
        dropout = {"activation_dropout": stack.stack_config.activation_dropout_p}
        config, blocks = stack.stack_config.model_copy(update=dropout), stack.own_blocks()
        for index, (spec, number) in enumerate(zip(stack.specs, stack.block_numbers, strict=True)):
            block, keys = blocks[number], length + (config.memory or 0)
            seen = min(keys, spec.window or keys)
            if stack.is_causal and not config.memory:  # The first queries see fewer keys.
                seen -= seen**2 // (2 * keys)
            flops = sum(
                sublayer.extra_flops(seen if name == "attention" else keys)
                for name, sublayer in block.sublayers().items()
            )
            linear, sparse = isinstance(block.attention, GatedDeltaNet), isinstance(block.feed_forward, MoE)
            yield _Block(
                stack.first_layer + min(index, config.layers - 1),
                Layer(config, block.has_cross_attention, linear, sparse, spec.window, flops),
                frozenset(names[weight] for weight in block.parameters()),
            )


class Step:
    """The sizes that the formulas share. Tokens are a micro-batch's, and `number_bytes` are one activation's."""

    def __init__(self, job: Job, layout: Layout, gpu_memory: int | None) -> None:
        config, parallel = job.config, layout.parallel
        self.job, self.layout, self.gpu_memory = job, layout, gpu_memory
        self.on_gpu = gpu_memory is not None
        self.tensor, self.context, self.expert = parallel.tensor, parallel.context, parallel.expert
        self.sequence = parallel.sequence_shards > parallel.context
        # The context ranks that all-gather keys and values, and those that exchange heads by all-to-all.
        self.gathering = parallel.all_gather_ranks(config.model.heads)
        self.head_shards = self.context // self.gathering
        rows = -(-config.global_batch // layout.replicas)
        self.rows = min(rows, layout.micro_batch)
        self.passes = -(-rows // self.rows)
        self.full_passes = rows / self.rows  # The last may be smaller.
        self.length, self.hidden = config.data.seq_len, config.model.hidden
        self.tokens = self.rows * self.length // self.context
        self.local_tokens = self.rows * self.length // parallel.sequence_shards
        precision = config.train.precision  # On a GPU, `auto` counts as bf16.
        self.fp8 = precision == "fp8"
        self.number_bytes = 4 if precision == "fp32" or (precision == "auto" and not self.on_gpu) else 2
        # Over how many ranks the master weights and the optimizer's state are sharded.
        shards_state = layout.sharding is None and config.shards_optimizer
        self.optimizer_shards = layout.holders if shards_state else layout.shard_size
        # The same for the experts. FSDP shards them only if its shard group is made of whole expert groups.
        whole_groups, rest = divmod(self.optimizer_shards, parallel.expert)
        self.expert_shards = 1 if rest else whole_groups
        self.fsdp_ignores_experts = bool(layout.sharding) and self.expert > 1 and self.expert_shards == 1
        stages = job.stages(parallel)
        self.stage_count = len(stages)
        self.ranks = job.ranks(self.tensor, self.expert, parallel.pipeline, stages)

    @functools.cached_property
    def overlaps_collectives(self) -> bool:
        config = self.job.config.model_copy(update={"parallel": self.layout.parallel})
        return overlaps_collectives(config, self.rows, self.on_gpu)

    def buckets(self, rank: Rank) -> Buckets:
        return rank.buckets(self.optimizer_shards, self.expert_shards)

    def updated(self, rank: Rank, **kinds: bool) -> float:
        """Return how many weights a rank's optimizer updates, without any padding."""
        dense, experts = (rank.count(expert=expert, trained=True, **kinds) for expert in (False, True))
        return dense / self.optimizer_shards + experts / self.expert_shards

    def head_widths(self, config: ModelConfig) -> tuple[int, int]:
        """Return the widths of a rank's queries and keys.

        Context parallelism repeats KV heads if it has too few, and MLA pads queries, keys and values to one size.
        """
        keys = math.lcm(config.kv_head_count // self.tensor, self.head_shards)
        size = max(config.head_width, config.value_width)
        return config.heads // self.tensor * size, keys * size

    def halo(self, layer: Layer) -> int | None:
        """Return how many keys a rank takes from the one before it, if the window is so short that they suffice."""
        is_short = layer.window is not None and layer.window <= self.length // self.gathering + 1
        return (layer.window or 1) - 1 if is_short else None

    def expert_rows(self, config: ModelConfig) -> float:
        """Return how many rows a rank's experts get if their loads are even. A dropped choice does not travel."""
        if config.capacity_factor and self.expert > 1:
            return self.tokens * min(config.top_k, config.capacity_factor)
        return self.tokens * config.top_k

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
