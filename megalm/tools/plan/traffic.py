"""Estimating the bytes that a rank sends in a step, assuming ring collectives."""

from collections.abc import Iterable
from typing import NamedTuple

from megalm.tools.plan.buckets import Summed
from megalm.tools.plan.job import Layer, Rank, Step


class Traffic(NamedTuple):
    """The bytes sent in each process group. `replica` is the traffic between the shard groups of hybrid FSDP."""

    tensor: float
    context: float
    expert: float
    pipeline: float
    data: float
    replica: float


def _gathered(size: float, ranks: int) -> float:
    """Return what a rank sends to all-gather, reduce-scatter or all-to-all `size` bytes. An all-reduce sends double."""
    return size * (ranks - 1) / ranks


def _tensor_moves(step: Step, layer: Layer) -> int:
    """Count a layer's tensor-parallel collectives on its hidden states. An all-reduce counts as two."""
    config, attentions = layer.config, 1 + layer.cross
    forward, backward = 2 * attentions, (2 + step.sequence) * attentions + 2 * layer.cross
    if config.experts:  # Each token has two results.
        forward, backward = forward + 4 + step.sequence, backward + 2 + step.sequence
        unneeded = 0
    else:
        forward, backward = forward + 2, backward + 2 + step.sequence
        # Recomputation stops at the last tensor that the backward pass needs.
        needs_output = config.hidden_dropout_p or config.post_norm or config.norm_placement != "input"
        unneeded = 0 if needs_output else 2 - step.sequence
    return forward + backward + (forward - unneeded) * (step.layout.recompute is True)


def traffic(step: Step, rank: Rank) -> Traffic:
    runs = 2 + (step.layout.recompute is True)
    states, tensor, context, expert = step.tokens * step.hidden, 0.0, 0.0, 0.0
    for layer, count in rank.layers:
        queries, keys = step.head_widths(layer.config)
        tensor += count * _tensor_moves(step, layer) * states * step.number_bytes
        if (
            layer.config.qk_norm == "projection"
        ):  # An all-reduce of two fp32 sums for each token, in each run.
            tensor += count * (1 + layer.cross) * runs * 2 * step.tokens * 2 * 4
        context += count * (1 + layer.cross) * runs * step.tokens * 2 * (queries + keys) * step.number_bytes
        if layer.config.experts:
            mask = layer.config.inner_size / step.tensor * (layer.config.activation_dropout_p > 0)
            sent = (2 * runs * step.hidden + (runs - 1) * mask) * step.number_bytes
            expert += count * step.slots(layer.config) * sent
    last_encoder_layer = step.job.model.first_layer - 1
    ends_encoder = step.sequence and any(last_encoder_layer in layers for layers in rank.stages.values())
    collectives = (rank.embeds + rank.has_head) * (2 + step.sequence) + ends_encoder
    tensor += collectives * states * step.number_bytes
    tensor += rank.has_head * step.tokens * 8 * step.tensor  # Two numbers of the loss, from each rank.

    data, replica, summed = (_of_fsdp if step.layout.sharding else _of_buckets)(step, rank)
    return max(
        (
            Traffic(
                _gathered(step.full_passes * tensor + 2 * step.sequence * 4 * own.tensor, step.tensor),
                _gathered(step.full_passes * context, step.context),
                _gathered(step.full_passes * expert, step.expert),
                step.full_passes * step.messages(rank) + 2 * 4 * own.pipeline,
                data,
                replica,
            )
            for own in summed
        ),
        key=sum,
    )


def _of_buckets(step: Step, rank: Rank) -> tuple[float, float, Iterable[Summed]]:
    """Return DDP's `data` and `replica` traffic, and the gradients that other groups all-reduce afterwards."""
    buckets, holders = step.buckets(rank), step.layout.holders
    for_each_element = 2 * 4  # An all-reduce of the fp32 gradients.
    if step.optimizer_shards > 1:
        # A reduce-scatter of them, and an all-gather of the working weights. gloo all-reduces in place of the first.
        for_each_element = (4 if step.on_gpu else 2 * 4) + step.number_bytes
    elements = _gathered(buckets.dense, holders) + _gathered(buckets.expert, holders // step.expert)
    return for_each_element * elements, 0.0, buckets.summed


def _of_fsdp(step: Step, rank: Rank) -> tuple[float, float, Iterable[Summed]]:
    """Like `_of_buckets`, for FSDP."""
    layout, shards = step.layout, step.layout.shard_size
    gradients = 4 * rank.count(trained=True, expert=False)
    root, blocks = rank.count(block=False), rank.count(block=True, expert=False)
    each_pass = root * len(rank.stages) + 2 * blocks - rank.count(last_block=True, expert=False)
    weights = root + blocks if layout.keeps_weights else step.passes * each_pass
    data = _gathered(weights * step.number_bytes + step.passes * gradients, shards)
    data += 2 * _gathered(4 * rank.count(trained=True, expert=True), layout.holders // step.expert)
    all_reduces = step.passes if layout.parallel.pipeline > 1 else 1
    replica = all_reduces * 2 * _gathered(gradients / shards, layout.holders // shards)
    shared = sum(_gathered(count, kind.shared) for kind, count in rank.elements.items() if kind.trained)
    return data, replica, [Summed(rank.count(trained=True, partial=True) / shards, shared / shards)]
