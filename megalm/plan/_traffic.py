"""The bytes that a rank sends in a step, if each collective is a ring."""

from typing import NamedTuple

from megalm.plan._job import Layer, Rank, Step


class Traffic(NamedTuple):
    """By the group in which they travel. `replica` is between the shard groups of hybrid FSDP."""

    tensor: float
    context: float
    expert: float
    pipeline: float
    data: float
    replica: float


def _gathered(size: float, ranks: int) -> float:
    """By an all-gather, a reduce-scatter or an all-to-all of `size` bytes in all. An all-reduce is two."""
    return size * (ranks - 1) / ranks


def _tensor_moves(step: Step, layer: Layer) -> int:
    """How many such collectives a layer makes of its states."""
    config, attentions = layer.config, 1 + layer.cross
    forward, backward = 2 * attentions, (2 + step.sequence) * attentions + 2 * layer.cross
    if config.experts:  # Each token has two results.
        forward, backward = forward + 4 + step.sequence, backward + 2 + step.sequence
        unneeded = 0
    else:
        forward, backward = forward + 2, backward + 2 + step.sequence
        # Recomputation stops at the last tensor that the backward pass needs.
        unneeded = 0 if config.hidden_rate or config.post_norm else 2 - step.sequence
    return forward + backward + (forward - unneeded) * (step.layout.recompute is True)


def traffic(step: Step, rank: Rank) -> Traffic:
    layout, runs = step.layout, 2 + (step.layout.recompute is True)
    states, tensor, context, expert = step.tokens * step.hidden, 0.0, 0.0, 0.0
    for layer, count in rank.layers:
        queries, keys = step.head_widths(layer.config)
        tensor += count * _tensor_moves(step, layer) * states * step.number_bytes
        context += count * (1 + layer.cross) * runs * step.tokens * 2 * (queries + keys) * step.number_bytes
        if layer.config.experts:
            mask = layer.config.inner_size / step.tensor * (layer.config.activation_rate > 0)
            sent = (
                runs * (step.state_bytes + step.number_bytes) * step.hidden
                + (runs - 1) * mask * step.number_bytes
            )
            expert += count * step.slots(layer.config) * sent
    ends_encoder = step.sequence and any(
        step.job.model.first_layer - 1 in layers for layers in rank.stages.values()
    )
    tensor += ((rank.embeds + rank.has_head) * (2 + step.sequence) + ends_encoder) * states * step.state_bytes
    tensor += rank.has_head * step.tokens * 8 * step.tensor  # Two numbers of the loss, from each rank.

    def gradients(**kinds: bool) -> float:
        return 4 * rank.count(trained=True, **kinds)

    shards, pipelined = layout.shard_size, layout.parallel.pipeline > 1
    shared = sum(
        2 * _gathered(4 * count / shards, kind.shared)
        for kind, count in rank.elements.items()
        if kind.trained
    )
    data, replica = 2 * _gathered(gradients(expert=False), layout.holders), 0.0
    if layout.sharding:
        root, blocks = rank.count(block=False), rank.count(block=True, expert=False)
        each_pass = root * len(rank.stages) + 2 * blocks - rank.count(last_block=True, expert=False)
        weights = root + blocks if layout.keeps_weights else step.passes * each_pass
        data = _gathered(weights * step.number_bytes + step.passes * gradients(expert=False), shards)
        replica = (
            2
            * _gathered(gradients(expert=False) / shards, layout.holders // shards)
            * (step.passes if pipelined else 1)
        )
    return Traffic(
        _gathered(
            step.full_passes * tensor + 2 * step.sequence * gradients(partial=True) / shards, step.tensor
        ),
        _gathered(step.full_passes * context, step.context),
        _gathered(step.full_passes * expert, step.expert),
        step.full_passes * step.messages(rank) + shared,
        data + 2 * _gathered(gradients(expert=True), layout.holders // step.expert),
        replica,
    )
