"""Estimating a layout's memory, communication volume and step time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megalm.training.run.planner.activations import layer_activations
from megalm.training.run.planner.hardware import Hardware
from megalm.training.run.planner.job import Job, Layout, Rank, Step
from megalm.training.run.planner.memory import Memory, peak
from megalm.training.run.planner.muon import muon_cost
from megalm.training.run.planner.pipeline import idle_time
from megalm.training.run.planner.traffic import Traffic, traffic
from mpu.collective_matmuls import all_reduce_pieces

_MEMORY_EFFICIENCY = 0.9  # An H100 moves 3.0 of its rated 3.35 TB/s.
_ATTENTION_PASSES = 3.5  # The backward pass costs two forward passes, and computes the scores again.
_BYTES_PER_LOGIT = 6  # It is written, read, and overwritten by its gradient.
_PASS_BYTES_PER_WEIGHT = 16  # It is read twice, and its gradient added to the sum.
_UPDATE_BYTES_PER_WEIGHT = 32
_COLLECTIVE_SHARE = 1 / 8  # The share of a GPU's cores that a collective is taken to occupy while it runs.
_SECONDS_PER_LAYER = 1e-3  # What Python needs to launch one layer's forward and backward pass.


@dataclass(frozen=True)
class Estimate:
    """Figures for the busiest rank. `bubble` is the idle fraction of a step, and `utilization` is the MFU."""

    layout: Layout
    memory: Memory
    traffic: Traffic
    bubble: float
    seconds: float
    utilization: float


class _Compute(NamedTuple):
    """The seconds of a rank's passes without their communication, and of the matmuls with its layers' weights."""

    total: float
    projections: float
    routed_experts: float


class _Seconds(NamedTuple):
    """`weight_gradients` are the part of the `passes` that a zero-bubble schedule can postpone."""

    passes: float
    weight_gradients: float
    update: float


def estimate(job: Job, layout: Layout, hardware: Hardware) -> Estimate:
    step = Step(job, layout, hardware.gpu_memory)
    return estimate_step(step, peak(step), hardware)


def estimate_step(step: Step, memory: Memory, hardware: Hardware) -> Estimate:
    job, layout = step.job, step.layout
    traffics = [traffic(step, rank) for rank in step.ranks]
    times = [_seconds(step, rank, sent, hardware) for rank, sent in zip(step.ranks, traffics, strict=True)]
    slowest = max(times)
    idle = _idle(step, slowest.weight_gradients / slowest.passes)
    seconds = slowest.passes * (1 + idle) + max(own.update for own in times)
    flops = job.flops_per_token * job.config.global_batch * step.length
    utilization = flops / (seconds * layout.devices * hardware.tflops * 1e12)
    return Estimate(layout, memory, max(traffics, key=sum), idle / (1 + idle), seconds, utilization)


def _idle(step: Step, postponed_share: float) -> float:
    """Return the pipeline's idle time over its busy time.

    The schedules count the weights' gradients as a third of the work. If they are less, they fill less of the bubble.
    """
    sizes = step.layout.parallel.pipeline, step.stage_count, step.passes
    plain, own = idle_time("1f1b", *sizes), idle_time(step.layout.parallel.schedule, *sizes)
    return plain - (plain - own) * 3 * postponed_share


def _seconds(step: Step, rank: Rank, sent: Traffic, hardware: Hardware) -> _Seconds:
    compute = _compute(step, rank, hardware)
    passes = compute.total + _exposed_in_passes(step, rank, sent, compute, hardware)
    update = _exposed_reduction(step, rank, sent, compute, hardware)
    update += _UPDATE_BYTES_PER_WEIGHT * step.updated(rank) / _bandwidth(hardware)
    update += muon_cost(step, rank).flops / _flops_per_second(hardware)
    update += hardware.all_to_all_seconds(sent.optimizer, step.tensor * step.layout.holders, 1, 0)
    return _Seconds(passes, (compute.projections + compute.routed_experts) / 3, update)


def _flops_per_second(hardware: Hardware) -> float:
    return hardware.tflops * 1e12 * hardware.efficiency.matmul


def _bandwidth(hardware: Hardware) -> float:
    return hardware.memory_speed * 1e9 * _MEMORY_EFFICIENCY


def _compute(step: Step, rank: Rank, hardware: Hardware) -> _Compute:
    recompute, efficiency = step.layout.recompute, hardware.efficiency
    repeats = recompute is True  # The forward pass runs a second time.
    accesses = efficiency.accesses * {True: 1.4, "selective": 1.2, False: 1}[recompute]
    projections = routed = attention = bytes_moved = 0.0
    for layer, count in rank.layers:
        projections += count * 6 * step.tokens * layer.projections
        routed += count * 6 * step.tokens * (layer.active - layer.projections)
        attention += count * step.tokens * layer.attention_flops * (_ATTENTION_PASSES + repeats)
        bytes_moved += count * accesses * layer_activations(step, layer)
    if step.fp8:
        projections /= efficiency.fp8_speedup
    heads = rank.has_head + rank.mtp_layers
    flops = (projections + routed) * (1 + repeats / 3) + attention + 6 * step.tokens * rank.table * heads
    flops += 6 * step.local_tokens * 2 * step.hidden**2 * rank.mtp_layers
    bytes_moved += _BYTES_PER_LOGIT * step.tokens * step.job.vocabulary_rows(step.tensor) * heads
    bytes_moved += _PASS_BYTES_PER_WEIGHT * rank.count()
    on_device = flops / _flops_per_second(hardware) + bytes_moved / _bandwidth(hardware)
    launching = rank.layer_count * (1 + repeats / 3) * _SECONDS_PER_LAYER
    total = max(step.full_passes * on_device, step.passes * launching)
    return _Compute(
        total, *(step.full_passes * own / _flops_per_second(hardware) for own in (projections, routed))
    )


def _exposed(step: Step, seconds: float, beside: float, pieces: float = math.inf) -> float:
    """Return what is left of collectives that run `beside` some computation. One of their `pieces` is never hidden.

    A CPU hides nothing, since its collectives need the same cores.
    """
    hidden = min(beside, seconds - seconds / pieces) if step.on_gpu else 0.0
    return seconds - hidden * (1 - _COLLECTIVE_SHARE)


def _exposed_in_passes(step: Step, rank: Rank, sent: Traffic, compute: _Compute, hardware: Hardware) -> float:
    """Return how long the passes wait for the tensor, context, expert and pipeline groups."""
    layout, tensor, layer_calls = step.layout, step.tensor, step.passes * rank.layer_count
    of_tensor = hardware.seconds(sent.tensor, tensor, 1, 8 * layer_calls)
    if step.overlaps_collectives and step.sequence:  # In a ring, a shard travels beside each piece but one.
        waiting = _exposed(step, of_tensor, compute.projections * (tensor - 1) / tensor)
    elif step.overlaps_collectives:
        waiting = _exposed(step, of_tensor, compute.projections, all_reduce_pieces(tensor))
    else:  # About half of them still run beside the matmuls of the backward pass.
        waiting = _exposed(step, of_tensor, compute.projections / 3, 2)

    waiting += hardware.all_to_all_seconds(sent.context, step.head_shards, tensor, 4 * layer_calls)
    waiting += hardware.seconds(
        sent.context_all_gather, step.gathering, tensor * step.head_shards, 3 * layer_calls
    )

    sparse = [(layer.config, count) for layer, count in rank.layers if layer.sparse]
    moe_calls = step.passes * sum(count for _, count in sparse)
    of_experts = hardware.all_to_all_seconds(sent.expert, step.expert, tensor, 7 * moe_calls)
    shared_weights = sum(count * (2 + own.gated) * own.shared_size * step.hidden for own, count in sparse)
    shared_flops = 6 * step.full_passes * step.tokens * shared_weights / tensor
    waiting += _exposed(step, of_experts, shared_flops / _flops_per_second(hardware))
    return waiting + hardware.seconds(sent.pipeline, layout.parallel.pipeline, tensor * layout.holders)


def _exposed_reduction(step: Step, rank: Rank, sent: Traffic, compute: _Compute, hardware: Hardware) -> float:
    """Return how long a step waits for the data-parallel group."""
    layout, tensor, shards = step.layout, step.tensor, step.layout.shard_size
    if layout.sharding:  # FSDP's collectives overlap with all of the compute.
        reduction = hardware.seconds(sent.data, shards, tensor, 3 * step.passes * rank.layer_count)
        beside = compute.total
    else:
        # The last backward pass hides the reduction, and the next forward pass the sharded optimizer's all-gather.
        reduction = hardware.seconds(sent.data, layout.holders, tensor, 2)
        beside = compute.total / step.passes * (1 if step.optimizer_shards > 1 else 2 / 3)
    reduction += hardware.seconds(sent.replica, layout.holders // shards, tensor * shards)
    return _exposed(step, reduction, beside, max(2, rank.layer_count))
