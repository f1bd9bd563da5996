"""Estimating a layout's memory, communication volume and step time."""

from dataclasses import dataclass

from megalm.training.run.planner.activations import layer_activations
from megalm.training.run.planner.job import Job, Layout, Rank, Step
from megalm.training.run.planner.memory import Memory, peak
from megalm.training.run.planner.traffic import Traffic, traffic

_MATMUL_EFFICIENCY = 0.7  # The fraction of the rated FLOP/s that large matmuls reach.
_ACCESSES_PER_ACTIVATION = 5  # It is written, read twice, and its gradient written and read.
_PASS_BYTES_PER_WEIGHT = 16  # It is read twice, and its gradient added to the sum.
_UPDATE_BYTES_PER_WEIGHT = 32
_SECONDS_PER_HOP = 2e-6
_SECONDS_PER_LAYER = 1e-3  # What Python needs to launch one layer's forward and backward pass.


@dataclass(frozen=True)
class Hardware:
    """One device, by default an H100 in half precision. Bandwidths are in GB/s in each direction."""

    tflops: float = 989
    memory_speed: float = 3350
    link: float = 450
    network: float = 50
    per_host: int = 8
    gpu_memory: int | None = 80 * 2**30  # In bytes. None stands for a CPU.

    def seconds(self, sent: float, ranks: int, stride: int, collectives: float = 0) -> float:
        """Return the time to send `sent` bytes in a group of `ranks` that are `stride` apart.

        The group's ranks on one host pool their network bandwidth. Each of the `collectives` adds latency per hop.
        """
        ranks_per_host = max(1, self.per_host // stride)
        speed = self.link if ranks <= ranks_per_host else min(self.link, self.network * ranks_per_host)
        return sent / (speed * 1e9) + collectives * (ranks - 1) * _SECONDS_PER_HOP

    def all_to_all_seconds(self, sent: float, ranks: int, stride: int, collectives: float) -> float:
        """The same for an all-to-all, in which each rank sends the other hosts' share over its own network link."""
        elsewhere = max(0, ranks - max(1, self.per_host // stride)) / max(1, ranks - 1)
        transfer = max(elsewhere / self.network, (1 - elsewhere) / self.link) * sent / 1e9
        return transfer + self.seconds(0, ranks, stride, collectives)


@dataclass(frozen=True)
class Estimate:
    """Figures for the busiest rank. `bubble` is the idle fraction of a step, and `utilization` is the MFU."""

    layout: Layout
    memory: Memory
    traffic: Traffic
    bubble: float
    seconds: float
    utilization: float


def estimate(job: Job, layout: Layout, hardware: Hardware) -> Estimate:
    step = Step(job, layout, hardware.gpu_memory)
    return estimate_step(step, peak(step), hardware)


def estimate_step(step: Step, memory: Memory, hardware: Hardware) -> Estimate:
    job, layout, ranks = step.job, step.layout, step.layout.parallel.pipeline
    traffics = [traffic(step, rank) for rank in step.ranks]
    times = [_seconds(step, rank, sent, hardware) for rank, sent in zip(step.ranks, traffics, strict=True)]
    stages, slots = step.stage_count // ranks, -(-step.passes // ranks) * ranks
    # The pipeline's idle time relative to its busy time. Interleaving pads the passes to a multiple of the ranks.
    idle = (ranks - 1 + (stages - 1) * (slots - step.passes)) / (stages * step.passes)
    seconds = max(passes for passes, _ in times) * (1 + idle) + max(update for _, update in times)
    flops = job.flops_per_token * job.config.global_batch * step.length
    utilization = flops / (seconds * layout.devices * hardware.tflops * 1e12)
    return Estimate(layout, memory, max(traffics, key=sum), idle / (1 + idle), seconds, utilization)


def _seconds(step: Step, rank: Rank, sent: Traffic, hardware: Hardware) -> tuple[float, float]:
    """Return the time of a rank's forward and backward passes, and that of the reduction and update after them."""
    layout, tensor = step.layout, step.tensor
    recompute_factor = 4 / 3 if layout.recompute is True else 1.0
    accesses = _ACCESSES_PER_ACTIVATION + {True: 2, "selective": 1, False: 0}[layout.recompute]
    flops = 6.0 * step.tokens * rank.table * (rank.has_head + rank.mtp_layers)
    flops += 6 * step.local_tokens * 2 * step.hidden**2 * rank.mtp_layers
    bytes_moved, layers = 0.0, 0
    for layer, count in rank.layers:
        flops += count * 3 * step.tokens * (2 * layer.active + layer.attention_flops) * recompute_factor
        bytes_moved += count * accesses * layer_activations(step, layer)
        layers += count
    bytes_moved += _PASS_BYTES_PER_WEIGHT * rank.count()
    bandwidth = hardware.memory_speed * 1e9
    on_device = flops / (hardware.tflops * 1e12 * _MATMUL_EFFICIENCY) + bytes_moved / bandwidth
    compute = step.passes * max(on_device, layers * recompute_factor * _SECONDS_PER_LAYER)

    layer_calls = step.passes * layers
    blocking = hardware.seconds(sent.tensor, tensor, 1, 8 * layer_calls)
    blocking += hardware.all_to_all_seconds(sent.context, step.context, tensor, 4 * layer_calls)
    moe_calls = step.passes * sum(count for layer, count in rank.layers if layer.sparse)
    blocking += hardware.all_to_all_seconds(sent.expert, step.expert, tensor, 7 * moe_calls)
    blocking += hardware.seconds(sent.pipeline, layout.parallel.pipeline, tensor * layout.holders)

    shards = layout.shard_size
    if layout.sharding:  # FSDP's collectives overlap with all of the compute.
        reduction = hardware.seconds(sent.data, shards, tensor, 3 * layer_calls)
        overlap = compute
    else:  # DDP's overlap with the last backward pass, but in a pipeline they come after it.
        reduction = hardware.seconds(sent.data, layout.holders, tensor, 2)
        overlap = 2 / 3 * compute / step.passes if layout.parallel.pipeline == 1 else 0.0
    reduction += hardware.seconds(sent.replica, layout.holders // shards, tensor * shards)
    exposed = max(reduction - overlap, reduction / max(2, layers))  # One layer's share is never hidden.
    return compute + blocking, exposed + _UPDATE_BYTES_PER_WEIGHT * step.updated(rank) / bandwidth
