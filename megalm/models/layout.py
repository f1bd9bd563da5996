"""Fitting a model on the meta device to this rank's place on the sequence, expert and pipeline axes."""

from collections.abc import Sequence

from torch import Tensor

import mpu
from megalm.config import ParallelConfig
from megalm.models.decoder import Decoder
from megalm.models.stages import pipeline_stages
from megalm.nn.moe import MoE
from megalm.nn.sequence_sharding import SequenceSharding


def lay_out(model: Decoder, parallel: ParallelConfig, seq_len: int) -> None:
    """Every rank must call it. Parameters of other pipeline ranks become None, so that the names stay the same."""
    model.stages, model.schedule = pipeline_stages(model, parallel, seq_len), parallel.schedule
    gathering = parallel.all_gather_ranks(model.config.heads)
    model.sharding = SequenceSharding(parallel.context, parallel.sequence_ranks, gathering)
    mpu.get_context_parallel_subgroups(gathering)  # All ranks must take part in making them.
    if parallel.sequence_ranks > 1:
        for name in sequence_parallel_parameters(model):
            mpu.set_placement(model, name, partial=True)
    if parallel.expert > 1:
        model.is_expert_parallel = True
        for module in list(model.modules()):
            if isinstance(module, MoE):
                module.shard_experts()
    if parallel.pipeline > 1:
        own_stages = range(mpu.get_pipeline_parallel_rank(), len(model.stages), parallel.pipeline)
        for name, layers in layers_by_parameter(model).items():
            ranks = pipeline_ranks(layers, model.stages, parallel.pipeline)
            mpu.get_pipeline_parallel_group(ranks)  # All ranks must take part in making the group.
            if mpu.get_pipeline_parallel_rank() not in ranks:
                path, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(path), leaf, None)
                continue
            model.first_stages[name] = next(n for n in own_stages if not layers.isdisjoint(model.stages[n]))
            if len(ranks) > 1:
                mpu.set_placement(model, name, pipeline_ranks=ranks)


def pipeline_ranks(layers: set[int], stages: Sequence[range], ranks: int) -> tuple[int, ...]:
    """The pipeline ranks that run any of `layers`."""
    found = {number % ranks for number, stage in enumerate(stages) if not layers.isdisjoint(stage)}
    return tuple(sorted(found))


def layers_by_parameter(model: Decoder) -> dict[str, set[int]]:
    """For each parameter, the layers whose pipeline stages need it. An encoder's layers are counted first."""
    users: dict[Tensor, set[int]] = {}
    for stack in model.stacks():
        for module, layers in stack.modules_by_layer():
            for parameter in module.parameters():
                users[parameter] = {stack.first_layer + layer for layer in layers}
    embedding = model.embedding
    first_layers, last_layer = {0, model.first_layer}, {model.config.total_layers - 1}
    is_used_last = embedding.head is None or model.config.mtp_layers
    users[embedding.tokens.weight] = first_layers | last_layer if is_used_last else first_layers
    if embedding.projection is not None:
        users[embedding.projection.weight] = first_layers | last_layer
    return {name: users[parameter] for name, parameter in model.named_parameters()}


def sequence_parallel_parameters(model: Decoder) -> list[str]:
    """The parameters that meet only the local sequence shard, so that the tensor ranks must sum their gradients."""
    found = set(model.mtp.parameters())
    for stack in model.stacks():
        found.update(stack.embedding.norm.parameters(), stack.final_norm.parameters())
        if not stack.embedding.positions.used_by_every_layer:
            found.update(stack.embedding.positions.parameters())
        for block in stack.own_blocks():
            found.update(block.sequence_parallel_parameters())
    return [name for name, parameter in model.named_parameters() if parameter in found]
