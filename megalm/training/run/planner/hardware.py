"""The devices to plan for: their ratings, and the share of those that a training step reaches."""

from dataclasses import dataclass, field

from megalm.config import TrainConfig

_H100_TFLOPS = {"half": 989.0, "tf32": 495.0, "fp32": 67.0}


@dataclass(frozen=True)
class Efficiency:
    """These are fitted to other frameworks' published speeds on H100s, by benchmarks/plan_calibration.py."""

    matmul: float = 0.48  # The share of the rated FLOP/s that matmuls and attention reach.
    fp8_speedup: float = 1.5  # Of a matmul over bf16, after paying for quantizing its operands.
    accesses: float = 2  # How often a step reads or writes as many bytes as a layer saves for backward.


@dataclass(frozen=True)
class Hardware:
    """One device, by default an H100 in half precision. Bandwidths are in GB/s in each direction."""

    tflops: float = _H100_TFLOPS["half"]
    memory_speed: float = 3350
    link: float = 450
    network: float = 50
    per_host: int = 8
    gpu_memory: int | None = 80 * 2**30  # In bytes. None stands for a CPU.
    hop_seconds: float = 2e-6
    efficiency: Efficiency = field(default_factory=Efficiency)

    @classmethod
    def of_cpu(cls, per_host: int) -> "Hardware":
        """About one core with gloo. The figures are rough, and only serve to rank layouts."""
        efficiency = Efficiency(fp8_speedup=1)
        return cls(0.1, 10, 1, 1, per_host, gpu_memory=None, hop_seconds=2e-4, efficiency=efficiency)

    def seconds(self, sent: float, ranks: int, stride: int, collectives: float = 0) -> float:
        """Return the time to send `sent` bytes in a group of `ranks` that are `stride` apart.

        The group's ranks on one host pool their network bandwidth. Each of the `collectives` adds latency per hop.
        """
        ranks_per_host = max(1, self.per_host // stride)
        speed = self.link if ranks <= ranks_per_host else min(self.link, self.network * ranks_per_host)
        return sent / (speed * 1e9) + collectives * (ranks - 1) * self.hop_seconds

    def all_to_all_seconds(self, sent: float, ranks: int, stride: int, collectives: float) -> float:
        """The same for an all-to-all, in which each rank sends the other hosts' share over its own network link."""
        elsewhere = max(0, ranks - max(1, self.per_host // stride)) / max(1, ranks - 1)
        transfer = max(elsewhere / self.network, (1 - elsewhere) / self.link) * sent / 1e9
        return transfer + self.seconds(0, ranks, stride, collectives)


def gpu_tflops(train: TrainConfig, half_tflops: float | None = None) -> float:
    """Return a GPU's TFLOP/s in the run's precision, given its rating in half precision. The default is an H100."""
    kind = "half" if train.precision != "fp32" else "tf32" if train.tf32 else "fp32"
    if half_tflops is None:
        return train.peak_tflops or _H100_TFLOPS[kind]
    return half_tflops * _H100_TFLOPS[kind] / _H100_TFLOPS["half"]
