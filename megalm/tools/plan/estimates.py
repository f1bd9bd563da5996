"""A layout's memory and traffic, and the time that they and its arithmetic would take."""

from dataclasses import dataclass

from megalm.tools.plan.job import Job, Layout, Rank, Step
from megalm.tools.plan.memory import Memory, layer_activations, peak
from megalm.tools.plan.traffic import Traffic, traffic

_PRODUCT_EFFICIENCY = 0.7  # The share of the rated arithmetic that large matrix products reach.
_TOUCHES_OF_AN_ACTIVATION = 5  # It is written, read twice, and its gradient written and read.
_BYTES_A_WEIGHT_A_PASS = 16  # It is read twice, and its gradient added to the sum.
_BYTES_A_WEIGHT_AN_UPDATE = 32
_SECONDS_A_HOP = 2e-6
_SECONDS_A_LAYER = 1e-3  # What Python needs to launch one layer's forward and backward pass.


@dataclass(frozen=True)
class Hardware:
    """Of one device, by default an H100 in half precision. Rates are in 1e12 FLOP/s, and in GB/s each way."""

    tflops: float = 989
    memory_speed: float = 3350
    link: float = 450
    network: float = 50
    per_host: int = 8
    gpu_memory: int | None = 80 * 2**30  # In bytes. None stands for a CPU.

    def seconds(self, sent: float, ranks: int, stride: int, collectives: float = 0) -> float:
        """In a group of `ranks` that lie `stride` apart. Those on one host share their ways out of it."""
        together = max(1, self.per_host // stride)
        speed = self.link if ranks <= together else min(self.link, self.network * together)
        return sent / (speed * 1e9) + collectives * (ranks - 1) * _SECONDS_A_HOP


@dataclass(frozen=True)
class Estimate:
    """Each is that of the rank that has the most. `bubble` is the share of a step in which it is idle."""

    layout: Layout
    memory: Memory
    traffic: Traffic
    bubble: float
    seconds: float
    utilization: float


def estimate(job: Job, layout: Layout, hardware: Hardware) -> Estimate:
    step, ranks = Step(job, layout, hardware.gpu_memory), layout.parallel.pipeline
    traffics = [traffic(step, rank) for rank in step.ranks]
    times = [_seconds(step, rank, sent, hardware) for rank, sent in zip(step.ranks, traffics, strict=True)]
    stages, slots = step.stage_count // ranks, -(-step.passes // ranks) * ranks
    idle = (ranks - 1 + (stages - 1) * (slots - step.passes)) / (stages * step.passes)
    seconds = max(passes for passes, _ in times) * (1 + idle) + max(update for _, update in times)
    flops = job.flops_per_token * job.config.global_batch * step.length
    return Estimate(
        layout,
        peak(step),
        max(traffics, key=sum),
        idle / (1 + idle),
        seconds,
        flops / (seconds * layout.devices * hardware.tflops * 1e12),
    )


def _seconds(step: Step, rank: Rank, sent: Traffic, hardware: Hardware) -> tuple[float, float]:
    """Those of a rank's passes, and those of what follows them."""
    layout, flops, moved, layers = step.layout, 6.0 * step.tokens * rank.table * rank.has_head, 0.0, 0
    again = {True: 4 / 3, "selective": 1.0, False: 1.0}[layout.recompute]
    touches = _TOUCHES_OF_AN_ACTIVATION + (2 if layout.recompute is True else 1 if layout.recompute else 0)
    for layer, count in rank.layers:
        scores = 2 * (1 + layer.cross) * step.length * step.head_widths(layer.config)[0]
        flops += count * 6 * step.tokens * (layer.active + scores) * again
        moved += count * touches * layer_activations(step, layer)
        layers += count
    moved += _BYTES_A_WEIGHT_A_PASS * rank.count()
    on_device = flops / (hardware.tflops * 1e12 * _PRODUCT_EFFICIENCY) + moved / (hardware.memory_speed * 1e9)
    work = step.passes * max(on_device, layers * again * _SECONDS_A_LAYER)

    each, tensor = step.passes * layers, step.tensor
    waiting = hardware.seconds(sent.tensor, tensor, 1, 8 * each)
    waiting += hardware.seconds(sent.context, step.context, tensor, 4 * each)
    waiting += hardware.seconds(sent.expert, step.expert, tensor, 4 * each)
    waiting += hardware.seconds(sent.pipeline, layout.parallel.pipeline, tensor * layout.holders)
    shards = layout.shard_size
    summing = hardware.seconds(
        sent.data, shards if layout.sharding else layout.holders, tensor, 3 * each if layout.sharding else 2
    )
    summing += hardware.seconds(sent.replica, layout.holders // shards, tensor * shards)
    if layout.sharding:  # Its collectives run beside the layers, all but those of one.
        exposed = max(summing - work, summing / max(2, layers))
    else:  # DDP's run beside the last backward pass, and a pipeline's after it.
        exposed = max(
            summing - 2 / 3 * work / step.passes * (layout.parallel.pipeline == 1), summing / max(2, layers)
        )
    updated = rank.count(trained=True) / step.optimizer_shards
    update = _BYTES_A_WEIGHT_AN_UPDATE * updated / (hardware.memory_speed * 1e9)
    return work + waiting, exposed + update
