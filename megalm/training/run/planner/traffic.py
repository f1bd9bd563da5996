"""Estimating the bytes that a rank sends in a step, assuming ring collectives."""

from collections.abc import Iterable
from typing import NamedTuple

from megalm.training.run.planner.buckets import Summed
from megalm.training.run.planner.job import Layer, Rank, Step
from megalm.training.run.planner.muon import muon_cost


class Traffic(NamedTuple):
    """The bytes sent in each process group.

    `context` has the all-to-alls of context parallelism, and `context_all_gather` the rest of it. `replica` is the
    traffic between the shard groups of hybrid FSDP, and `optimizer` that of Muon's matrices.
    """

    tensor: float
    context: float
    context_all_gather: float
    expert: float
    pipeline: float
    data: float
    replica: float
    optimizer: float


def _gathered(size: float, ranks: int) -> float:
    """Return what a rank sends to all-gather, reduce-scatter or all-to-all `size` bytes. An all-reduce sends double."""
    return size * (ranks - 1) / ranks


def _attention_collectives(step: Step, layer: Layer) -> tuple[float, float]:
    """Return the bytes of a layer's attention in the tensor group, in the forward and in the backward pass."""
    config, attentions = layer.config, 1 + layer.cross
    column = step.tokens * step.number_bytes  # One feature of all tokens.
    states = column * step.hidden
    if layer.linear:  # All heads share the weight of a norm.
        return 2 * states, (
            2 + step.sequence
        ) * states + 2 * config.linear_sizes.value_size * step.number_bytes
    gate = 2 * states * config.attention_gate
    if config.kv_lora_rank:  # The backward pass all-reduces the gradients of the latent vectors.
        latents = (config.q_lora_rank or step.hidden) + config.kv_lora_rank + config.rope_width
        return (2 + step.sequence) * states, step.sequence * states + 2 * latents * column + gate
    forward = (2 * attentions + step.sequence * config.attention_gate) * states
    backward = ((2 + step.sequence) * attentions + 2 * layer.cross) * states + gate
    if config.qk_norm == "projection":  # An all-reduce of two fp32 sums for each token.
        sums = attentions * 2 * step.tokens * 2 * 4
        return forward + sums, backward + sums
    return forward, backward + attentions * 2 * 2 * config.head_width * step.number_bytes * bool(
        config.qk_norm
    )


def _tensor_bytes(step: Step, layer: Layer) -> float:
    """Return the bytes of a layer's tensor-parallel collectives. An all-reduce counts twice."""
    config, states = layer.config, step.tokens * step.hidden * step.number_bytes
    forward, backward = _attention_collectives(step, layer)
    if layer.sparse:  # The routed experts and the shared ones each all-reduce once in each pass.
        all_reduces = 2 + 2 * bool(config.shared_experts)
        moves = all_reduces + step.sequence
        # Recomputation skips the final all-reduces, unless the shared expert's gate saves a tensor after them.
        last = 0 if config.shared_expert_gate else all_reduces
        forward += moves * states
        backward += moves * states + 2 * step.tokens * config.top_k * 4  # And the routing weights' gradient.
    else:
        forward, backward, last = (
            forward + 2 * states,
            backward + (2 + step.sequence) * states,
            2 - step.sequence,
        )
    if step.fp8 and step.sequence:  # What a projection all-gathers is quantized first, so half of it travels.
        gathers = (1 + layer.cross) * (not (layer.linear or config.kv_lora_rank)) + (not layer.sparse)
        forward -= gathers * states / 2
        backward -= gathers * states / 2 * (1 + step.overlaps_collectives)
    # Recomputation stops at the last tensor that the backward pass needs.
    needs_output = config.hidden_dropout_p or config.post_norm or config.norm_placement != "input"
    redone = forward if needs_output else forward - last * states
    return forward + backward + redone * (step.layout.recompute is True)


def _context_bytes(step: Step, layer: Layer, forward_runs: int) -> float:
    """Return what a layer sends in its all-to-alls between tokens and heads, and to sum its loads in each sequence."""
    if layer.linear:
        sizes = layer.config.linear_sizes
        width = (sizes.key_heads * sizes.key_size + sizes.value_heads * (sizes.value_size + 1)) / step.tensor
    else:
        width = (1 + layer.cross) * sum(step.head_widths(layer.config))
    sums_loads = layer.sparse and step.job.config.balance == "sequence"
    loads = forward_runs * 2 * step.rows * layer.config.experts * 8 * sums_loads
    exchanged = (forward_runs + 1) * step.tokens * 2 * width * step.number_bytes
    return _gathered(exchanged, step.head_shards) + _gathered(loads, step.context)


def _all_gather_bytes(step: Step, layer: Layer, forward_runs: int) -> float:
    """Return what a layer sends to fetch the keys and values in each pass, and to return their fp32 gradients."""
    if step.gathering == 1:
        return 0.0
    queries, keys = step.head_widths(layer.config)
    for_each_key = 2 * keys * ((forward_runs + 1) * step.number_bytes + 4)
    if (halo := step.halo(layer)) is not None:
        return step.rows * halo * for_each_key / step.head_shards
    # To balance the causal work, half of the queries and results are traded, and in backward their gradients too.
    traded = (forward_runs + 2) * queries * step.number_bytes
    return step.tokens * ((step.gathering - 1) * for_each_key + traded)


def _expert_bytes(step: Step, layer: Layer, forward_runs: int) -> float:
    """A row travels there with its routing weight and any dropout key, and back alone. The counts go ahead."""
    config, rows = layer.config, step.expert_rows(layer.config)
    only_forward = 4 * config.experts + 8 * rows * (config.activation_dropout_p > 0)
    return (forward_runs + 1) * rows * (2 * step.hidden + 1) * step.number_bytes + forward_runs * only_forward


def traffic(step: Step, rank: Rank) -> Traffic:
    forward_runs = 1 + (step.layout.recompute is True)
    states, tensor, context, all_gather, expert = step.tokens * step.hidden, 0.0, 0.0, 0.0, 0.0
    for layer, count in rank.layers:
        tensor += count * _tensor_bytes(step, layer)
        context += count * _context_bytes(step, layer, forward_runs)
        all_gather += count * _all_gather_bytes(step, layer, forward_runs)
        expert += count * _expert_bytes(step, layer, forward_runs) if layer.sparse else 0
    last_encoder_layer = step.job.model.first_layer - 1
    ends_encoder = step.sequence and any(last_encoder_layer in layers for layers in rank.stages.values())
    # Each depth of multi-token prediction uses the embedding and the head again.
    embeds, heads = rank.embeds + rank.mtp_layers, rank.has_head + rank.mtp_layers
    collectives = (embeds + heads) * (2 + step.sequence) + ends_encoder
    tensor += collectives * states * step.number_bytes
    tensor += heads * step.tokens * 8 * step.tensor  # Two numbers of the loss, from each rank.

    data, replica, summed = (_of_fsdp if step.layout.sharding else _of_buckets)(step, rank)
    data += 2 * _gathered(step.job.router_statistics_bytes, step.layout.devices)
    for_muon = muon_cost(step, rank).sent
    return max(
        (
            Traffic(
                _gathered(step.full_passes * tensor + 2 * step.sequence * 4 * own.tensor, step.tensor),
                step.full_passes * context,
                step.full_passes * all_gather,
                _gathered(step.full_passes * expert, step.expert),
                step.full_passes * step.messages(rank) + 2 * 4 * own.pipeline,
                data,
                replica,
                for_muon,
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
    all_reduces = step.passes if layout.parallel.pipeline > 1 else 1
    replica = all_reduces * 2 * _gathered(gradients / shards, layout.holders // shards)
    expert_gradients = 4 * rank.count(trained=True, expert=True)
    if step.fsdp_ignores_experts:
        data += 2 * _gathered(expert_gradients, layout.holders // step.expert)
    else:  # The experts are units of their own, of which not even the last stays gathered.
        gathers = 1 if layout.keeps_weights else 2 * step.passes
        sent = gathers * rank.count(expert=True) * step.number_bytes + step.passes * expert_gradients
        data += _gathered(sent, step.expert_shards)
        replica += (
            all_reduces * 2 * _gathered(expert_gradients / step.expert_shards, layout.holders // shards)
        )
    shared = sum(_gathered(count, kind.shared) for kind, count in rank.elements.items() if kind.trained)
    return data, replica, [Summed(rank.count(trained=True, partial=True) / shards, shared / shards)]
