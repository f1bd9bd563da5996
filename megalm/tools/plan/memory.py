"""Estimating a rank's peak memory in a training step."""

from typing import NamedTuple

import mpu
from megalm.config import ModelConfig
from megalm.runtime.hardware import working_dtype
from megalm.tools.plan.job import Layer, Rank, Step

# The optimizer's state for each trained weight.
_OPTIMIZER_BYTES = {"sgd": 4, "lion": 4, "muon": 4, "adafactor": 0, "adamw_8bit": 2}
_ADAM_BYTES = 8


class Memory(NamedTuple):
    """`optimizer` includes the default backend's master weights.

    `buffers` are gathered weights, messages and the scratch space of one operation.
    """

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float


def _norm(step: Step, config: ModelConfig) -> float:
    """Return the bytes per token that a norm saves: its input, or for the CPU's RMSNorm two fp32 tensors."""
    return step.hidden * (2 * 4 if config.norm.startswith("rms") and not step.on_gpu else step.number_bytes)


def _keeps_scores(step: Step, config: ModelConfig) -> bool:
    unfused = config.attention_dropout_p > 0 and (not step.on_gpu or step.job.config.is_exact)
    return unfused or config.positions.startswith(("relative", "buckets", "alibi_learned"))


def _scores(step: Step, config: ModelConfig) -> float:
    """Return how many attention scores one attention layer saves."""
    if not _keeps_scores(step, config):
        return 0
    return step.tokens * (step.length + (config.memory or 0)) * config.heads / step.tensor


def _attention(step: Step, config: ModelConfig, selective: bool) -> float:
    queries, keys = step.head_widths(config)
    rotary = config.positions.startswith(("rotary", "xpos"))
    widths = 2 * queries + 2 * keys + (queries + keys) * (rotary + 2 * bool(config.qk_norm))
    if not _keeps_scores(step, config):
        return step.tokens * (widths + queries * (step.context > 1)) * step.number_bytes
    if selective:
        return step.tokens * widths * step.number_bytes
    for_each_score = step.number_bytes + (1 + step.number_bytes) * (config.attention_dropout_p > 0)
    widths = 4 * queries + (2 * queries + 3 * keys + queries) * bool(config.qk_norm)
    return step.tokens * widths * step.number_bytes + _scores(step, config) * for_each_score


def _feed_forward(step: Step, config: ModelConfig, selective: bool) -> float:
    inner, inputs = config.inner_size / step.tensor, 1 + config.gated
    if config.experts:  # Each slot has a token and its inner features, and each token two results.
        each = step.hidden + inner * ((2 - selective) * inputs + (config.activation_dropout_p > 0))
        gathered = (step.tokens - step.local_tokens) * step.hidden
        return (step.slots(config) * each + 2 * step.tokens * step.hidden + gathered) * step.number_bytes
    copies = inputs if selective else 2 * inputs
    if config.activation == "relu" and not config.activation_dropout_p:
        copies = 1  # ReLU's backward pass needs only its result.
    mask_bytes = config.activation_dropout_p > 0 and not selective
    return step.tokens * inner * (copies * step.number_bytes + mask_bytes)


def layer_activations(step: Step, layer: Layer, selective: bool = False) -> float:
    """Return the bytes that a layer saves for the backward pass of one micro-batch."""
    config, attentions = layer.config, 1 + layer.cross
    norms = 2 if config.norm_placement == "both" else 1
    around = norms * _norm(step, config) + step.hidden * (step.number_bytes + (config.hidden_dropout_p > 0))
    inside = attentions * _attention(step, config, selective) + _feed_forward(step, config, selective)
    inside += step.job.extra_activations * step.tokens / step.tensor * step.number_bytes
    return (attentions + 1) * step.local_tokens * around + inside


def _in_flight(step: Step, rank: Rank) -> float:
    """Return how many micro-batches a rank has in flight, on average over its stages."""
    ranks, stages = step.layout.parallel.pipeline, len(rank.stages)
    if stages == 1:
        return min(step.passes, ranks - rank.number)
    return min(step.passes, ((stages - 1) * ranks + 2 * (ranks - 1 - rank.number) + 1) / stages)


def peak(step: Step) -> Memory:
    """Return the peak memory of the rank that needs the most."""
    return max((_memory(step, rank) for rank in step.ranks), key=sum)


def _state(step: Step, rank: Rank) -> tuple[float, float, float]:
    """Return the bytes of the weights, the gradients, and the optimizer with any master weights."""
    name, shards = step.job.config.optim.name, step.optimizer_shards
    updated = rank.count(expert=False, trained=True) / shards
    updated += rank.count(expert=True, trained=True) / step.expert_shards
    measured = step.job.optimizer_bytes
    optimizer = (_OPTIMIZER_BYTES.get(name, _ADAM_BYTES) if measured is None else measured) * updated
    if name == "muon":
        optimizer += 4 * rank.count(block=False, trained=True) / shards
    if step.layout.sharding:  # FSDP's shards are fp32, and it casts them as it gathers them.
        return 4 * (rank.count(expert=False) / shards + rank.count(expert=True)), 4 * updated, optimizer
    buckets, is_half = step.buckets(rank), step.number_bytes == 2
    elements, frozen = buckets.dense + buckets.expert, rank.count(trained=False)
    weights = step.number_bytes * (elements + frozen) + 4 * frozen * is_half  # Checkpoints need that copy.
    return weights, 4 * elements, optimizer + 4 * buckets.updated * is_half


def _in_loss(step: Step, rank: Rank) -> float:
    """Return the loss's scratch space: a logit chunk, the head's gradient or the other chunks, and hidden states."""
    rows, is_half = step.job.vocabulary_rows(step.tensor), step.number_bytes == 2
    chunk = min(step.tokens, mpu.loss_chunk_size(rows, step.hidden, step.gpu_memory))
    for_each_logit = step.number_bytes + 4 * (is_half and not step.on_gpu)  # The CPU sums in an fp32 copy.
    dtype = working_dtype(step.job.config.train.precision.replace("auto", "bf16"))
    for_the_head = 4.0 * rank.table
    if not step.layout.sharding and mpu.loss_keeps_logits(step.tokens, step.hidden, chunk, dtype):
        for_the_head = (step.tokens - chunk) * rows * step.number_bytes
    centered_head = 2 * is_half * rank.table
    states = 2 * (step.tokens + step.local_tokens) * step.hidden * step.number_bytes
    return for_the_head + centered_head + chunk * rows * for_each_logit + states


def _memory(step: Step, rank: Rank) -> Memory:
    config, layout = step.job.config, step.layout
    model, recompute = config.model, layout.recompute
    weights, gradients, optimizer = _state(step, rank)
    states = step.local_tokens * step.hidden * step.number_bytes
    layers = sum(count for _, count in rank.layers)

    kept = [(layer_activations(step, layer, recompute == "selective"), count) for layer, count in rank.layers]
    redone = max(own for own, _ in kept) * min(layers, config.train.recompute_layers) * (recompute is True)
    of_layers = sum(each * count for each, count in kept)
    if recompute is True:
        of_layers = layers * states / config.train.recompute_layers
    activations = _in_flight(step, rank) * (of_layers + states * (not rank.has_head or len(rank.stages) > 1))
    memory_tokens = (model.memory or 0) * model.layers * step.rows  # Transformer-XL's segment memory.
    activations += 2 * step.number_bytes * memory_tokens * step.hidden * step.full_passes

    # The scratch space in the loss, and in the last layer's backward pass.
    in_loss = _in_loss(step, rank)
    scores = max(_scores(step, layer.config) for layer, _ in rank.layers)
    widest = max(layer.config.inner_size * (1 + layer.config.gated) for layer, _ in rank.layers) / step.tensor
    in_attention = scores * (step.number_bytes + (1 + 2 * step.number_bytes) * (recompute == "selective"))
    in_layer = redone + max(in_attention, step.tokens * widest * step.number_bytes) + 2 * states
    # An interleaved schedule keeps what it sends.
    messages = step.messages(rank) * step.full_passes * (len(rank.stages) > 1)
    if not layout.sharding:
        # DDP's buckets always exist, and the layers and the embedding accumulate straight into them.
        scratch = max(in_loss * rank.has_head, in_layer)
        return Memory(weights, gradients, optimizer, activations, scratch + messages)

    # FSDP gathers weights and makes whole gradients, so the embedding's backward pass is a third such moment.
    table = 4.0 * rank.table
    is_tied = rank.has_head and rank.embeds > 0 and model.tie_embeddings and layout.parallel.pipeline == 1
    tied = table if is_tied else 0
    block, root = max(layer.weights for layer, _ in rank.layers), rank.count(block=False)
    lasting = step.number_bytes * (rank.count(expert=False) if layout.keeps_weights else root)
    passing = step.number_bytes * block * (not layout.keeps_weights)
    # Whole gradients take the place of a block's activations, and are copied once to be scattered.
    in_layer = max(in_layer, 3 * 4 * block - kept[-1][0] * (recompute is not True)) + passing * min(2, layers)
    at_start = max((in_loss + passing) * rank.has_head, in_layer + tied) + lasting
    at_end = max(table * (rank.embeds > 0) + 2 * tied, 2 * 4 * root) + lasting

    # Its gradients are made afresh, and grow as the activations are freed.
    freed = activations / _in_flight(step, rank)
    moments = (
        (gradients * (step.passes > 1), activations, at_start),
        (gradients, activations - freed, at_end),
    )
    gradients, activations, scratch = max(moments, key=sum)
    return Memory(weights, gradients, optimizer, activations, scratch + messages)
