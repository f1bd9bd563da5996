"""Estimating a rank's peak memory in a training step."""

from typing import NamedTuple

import mpu
from megalm.runtime.hardware import working_dtype
from megalm.training.run.planner.activations import (
    layer_activations,
    layer_scratch,
    norm_bytes,
    weight_gradient_operands,
)
from megalm.training.run.planner.job import Rank, Step
from megalm.training.run.planner.muon import muon_cost
from megalm.training.run.planner.pipeline import InFlight, most_in_flight

# The optimizer's state for each trained weight.
_OPTIMIZER_BYTES = {"sgd": 4, "lion": 4, "muon": 4, "adafactor": 0, "adamw_8bit": 2}
_ADAM_BYTES = 8


class Memory(NamedTuple):
    """`optimizer` includes the default backend's master weights, and any moving average of the weights.

    `buffers` are gathered weights, messages and the scratch space of one operation.
    """

    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float


def _in_flight(step: Step, rank: Rank) -> list[InFlight]:
    """Of ranks that are alike, the first has the most forward passes in flight, and the last defers the most."""
    parallel = step.layout.parallel
    return [
        moment
        for number in {rank.numbers[0], rank.numbers[-1]}
        for moment in most_in_flight(
            parallel.schedule, number, parallel.pipeline, step.stage_count, step.passes
        )
    ]


def peak(step: Step) -> Memory:
    """Return the peak memory of the rank that needs the most."""
    moments = [_in_passes(step, rank) for rank in step.ranks]
    for rank in step.ranks:
        if rank.matrices:  # The activations are gone by the time of Muon's update.
            moments.append(Memory(*_state(step, rank), 0, muon_cost(step, rank).scratch))
    return max(moments, key=sum)


def _state(step: Step, rank: Rank) -> tuple[float, float, float]:
    """Return the bytes of the weights, the gradients, and the optimizer with any master weights."""
    name, shards = step.job.config.optim.name, step.optimizer_shards
    updated = step.updated(rank)
    measured = step.job.optimizer_bytes
    optimizer = (_OPTIMIZER_BYTES.get(name, _ADAM_BYTES) if measured is None else measured) * updated
    if name == "muon":
        optimizer += 4 * rank.count(block=False, trained=True) / shards
    if step.job.config.train.ema_decay:
        optimizer += 4 * updated
    if step.layout.sharding:  # FSDP's shards are fp32, and it casts them as it gathers them.
        held = rank.count(expert=False) / shards + rank.count(expert=True) / step.expert_shards
        return 4 * held, 4 * updated, optimizer
    buckets, is_half = step.buckets(rank), step.number_bytes == 2
    elements, frozen = buckets.dense + buckets.expert, rank.count(trained=False)
    weights = step.number_bytes * (elements + frozen) + 4 * frozen * is_half  # Checkpoints need that copy.
    return weights, 4 * elements, optimizer + 4 * buckets.updated * is_half


def _largest_chunk(step: Step) -> int:
    return mpu.loss_chunk_size(step.job.vocabulary_rows(step.tensor), step.hidden, step.gpu_memory)


def _keeps_logits(step: Step, tokens: int) -> bool:
    """Whether the loss keeps the logits' gradients for the backward pass, and not the head's."""
    dtype = working_dtype(step.job.config.train.precision.replace("auto", "bf16"))
    chunk = min(tokens, _largest_chunk(step))
    return not step.layout.sharding and mpu.loss_keeps_logits(tokens, step.hidden, chunk, dtype)


def _in_loss(step: Step, rank: Rank) -> float:
    """Return the loss's scratch space: a logit chunk, the head's gradient or the other chunks, and hidden states.

    Multi-token prediction calls the loss a second time, while the first call's gradients wait for the backward pass.
    """
    rows, is_half = step.job.vocabulary_rows(step.tensor), step.number_bytes == 2
    calls = [step.tokens, rank.mtp_layers * step.tokens] if rank.mtp_layers else [step.tokens]
    for_the_head = 0.0
    for tokens in calls:
        chunk, keeps_logits = min(tokens, _largest_chunk(step)), _keeps_logits(step, tokens)
        for_the_head += tokens * rows * step.number_bytes if keeps_logits else 4 * rank.table
    is_capped = bool(step.job.config.model.logit_softcap)
    # The CPU sums in an fp32 copy, and keeps the slope of a soft cap in another.
    for_each_logit = step.number_bytes * (not keeps_logits) + 4 * (is_half + is_capped) * (not step.on_gpu)
    centered_head = 2 * rank.table * (is_half and not is_capped)
    states = 2 * (sum(calls) + step.local_tokens) * step.hidden * step.number_bytes
    return for_the_head + centered_head + chunk * rows * for_each_logit + states


def _around_mtp_blocks(step: Step, rank: Rank) -> float:
    """Return what multi-token prediction saves outside its blocks: three norms, and the projection's input."""
    norms = 3 * norm_bytes(step, step.hidden, step.job.config.model.norm)
    return rank.mtp_layers * step.local_tokens * (norms + 2 * step.hidden * step.number_bytes)


def _in_passes(step: Step, rank: Rank) -> Memory:
    config, layout = step.job.config, step.layout
    model, recompute = config.model, layout.recompute
    weights, gradients, optimizer = _state(step, rank)
    states = step.local_tokens * step.hidden * step.number_bytes
    layers = rank.layer_count

    kept = [(layer_activations(step, layer, recompute == "selective"), count) for layer, count in rank.layers]
    redone = max(own for own, _ in kept) * min(layers, config.train.recompute_layers) * (recompute is True)
    of_layers = sum(each * count for each, count in kept)
    if recompute is True:
        of_layers = layers * states / config.train.recompute_layers
    of_layers += _around_mtp_blocks(step, rank)
    of_layers += states * (not rank.has_head or len(rank.stages) > 1)
    deferred = sum(count * weight_gradient_operands(step, layer) for layer, count in rank.layers)
    if rank.has_head and _keeps_logits(step, step.tokens):  # Then the head's gradient is postponed too.
        features = step.job.vocabulary_rows(step.tensor) + step.hidden
        deferred += (1 + rank.mtp_layers) * step.tokens * features * step.number_bytes
    activations, in_flight = max(
        (moment.forward * of_layers + moment.deferred * deferred, moment.forward)
        for moment in _in_flight(step, rank)
    )
    memory_tokens = (model.memory or 0) * model.layers * step.rows  # Transformer-XL's segment memory.
    activations += 2 * step.number_bytes * memory_tokens * step.hidden * step.full_passes

    # The scratch space in the loss, and in the last layer's backward pass.
    in_loss = _in_loss(step, rank)
    widest = max(layer_scratch(step, layer, recompute == "selective") for layer, _ in rank.layers)
    in_layer = redone + widest + 2 * states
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
    root = rank.count(block=False)
    # The weights of a block that FSDP gathers, and the most of them that it reduces at once.
    block = max(layer.weights - layer.routed * step.fsdp_ignores_experts for layer, _ in rank.layers)
    unit = block
    if step.expert > 1 and not step.fsdp_ignores_experts:
        unit = max(max(layer.weights - layer.routed, layer.routed) for layer, _ in rank.layers)
    managed = rank.count(expert=False) if step.fsdp_ignores_experts else rank.count()
    lasting = step.number_bytes * (managed if layout.keeps_weights else root)
    passing = step.number_bytes * block * (not layout.keeps_weights)
    # Whole gradients take the place of a block's activations, and are copied once to be scattered.
    whole = 4 * (2 * unit + block) - kept[-1][0] * (recompute is not True)
    if step.fsdp_ignores_experts:  # Their gradient is made apart, and then added to the sum.
        in_layer += 4 * max(layer.routed for layer, _ in rank.layers) * (step.passes > 1)
    in_layer = max(in_layer, whole) + passing * min(2, layers)
    at_start = max((in_loss + passing) * rank.has_head, in_layer + tied) + lasting
    at_end = max(table * (rank.embeds > 0) + 2 * tied, 2 * 4 * root) + lasting

    # Its gradients are made afresh, and grow as the activations are freed.
    freed = activations / in_flight
    moments = (
        (gradients * (step.passes > 1), activations, at_start),
        (gradients, activations - freed, at_end),
    )
    gradients, activations, scratch = max(moments, key=sum)
    return Memory(weights, gradients, optimizer, activations, scratch + messages)
