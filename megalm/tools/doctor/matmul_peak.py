"""The speed of a large matmul on each rank."""

import logging
import socket
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

import mpu
from megalm.runtime.hardware import rated_flops
from megalm.runtime.world import World
from megalm.tools.doctor.kernels import has_bf16, has_fp8

_log = logging.getLogger(__name__)

# The matrix size and the matmuls per round. A GPU's round is long enough to hide the launch overhead.
_SIZES = {"cpu": (128, 2), "cuda": (8192, 20)}
_ROUNDS = 5
_SLOW = 0.75  # A fraction of the other ranks' median speed. Healthy GPUs of one kind differ by about 5%.


def measure_matmuls(world: World) -> tuple[list[dict[str, Any]], list[str]]:
    """Return each rank's measured and rated TFLOP/s, and a problem for each rank far slower than the others."""
    _log.info("Measuring the speed of matmuls.")
    device, rated = world.device, rated_flops(world.device)
    entry: dict[str, Any] = {"rank": world.rank, "host": socket.gethostname()}
    for precision, available, speedup in (("bf16", has_bf16(device), 1), ("fp8", has_fp8(device), 2)):
        with world.taking_its_time():
            entry[f"{precision}_tflops"] = _tflops(device, fp8=precision == "fp8") if available else None
        entry[f"rated_{precision}_tflops"] = speedup * rated / 1e12 if rated and available else None
    ranks = world.gather(entry)
    # CPU ranks compete for their host's cores, so their speeds say nothing about the hardware.
    return ranks, slow_ranks(ranks) if device.type == "cuda" else []


def slow_ranks(ranks: Sequence[dict[str, Any]]) -> list[str]:
    problems = []
    for precision in ("bf16", "fp8"):
        key = f"{precision}_tflops"
        measured = [entry for entry in ranks if entry[key] is not None]
        for entry in measured if len(measured) > 1 else ():
            median = statistics.median(other[key] for other in measured if other is not entry)
            if entry[key] < _SLOW * median:
                problems.append(
                    f"Rank {entry['rank']} on {entry['host']} reaches {entry[key]:g} TFLOP/s in {precision}, and the "
                    f"others {median:g}. Check its GPU's temperature and power limit, and what else runs on it."
                )
    return problems


def _tflops(device: torch.device, fp8: bool) -> float:
    size, count = _SIZES[device.type]
    # Random values, because a GPU draws less power and keeps a higher clock on regular ones.
    values = torch.randn(2, size, size, device=device, generator=torch.Generator(device).manual_seed(0))
    x, weight = values.to(torch.float8_e4m3fn if fp8 else torch.bfloat16)
    one, seconds = torch.ones((), device=device), []
    for _ in range(1 + _ROUNDS):  # The first one loads the kernel.
        began = time.perf_counter()
        for _ in range(count):
            result = mpu.matmul(x, weight.t(), scales=(one, one) if fp8 else None, out_dtype=torch.bfloat16)
        result[0, 0].item()  # It waits for the device.
        seconds.append(time.perf_counter() - began)
    return float(f"{2 * size**3 * count / min(seconds[1:]) / 1e12:.3g}")
