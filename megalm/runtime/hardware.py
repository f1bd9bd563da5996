"""The machine's cores, memory and FLOP/s, and tuning of the C allocator."""

import ctypes
import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import mpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The dtype of a run's weights and activations, by its precision. An fp8 run is a bf16 run whose matmuls
# quantize their operands.
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

# Dense half-precision TFLOP/s from NVIDIA's data sheets, keyed by part of the GPU's name. The first match wins.
_HALF_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H800 PCIe": 756,
    "H800 NVL": 835,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def working_dtype(precision: str) -> torch.dtype:
    return HALF_TYPES.get(precision, torch.float32)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def cpu_cores() -> list[int]:
    """Return the cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, only to fault them in again the next step."""
    _tune_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """Make glibc return every large block at once. By default it learns to keep blocks of up to 32 MiB."""
    _tune_malloc({_M_MMAP_THRESHOLD: 2**20})


def _tune_malloc(settings: dict[int, int]) -> None:
    with suppress(OSError, AttributeError):  # The C library is not glibc.
        for name, value in settings.items():
            ctypes.CDLL("libc.so.6").mallopt(name, value)


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes allocated to tensors on a GPU, or this process's peak resident size on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # psutil has no peak on Linux, and getrusage would include the launcher's.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory_in_use(device: torch.device) -> int:
    """Return the bytes now allocated to tensors on a GPU, or this process's resident size on the CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return psutil.Process().memory_info().rss


def rated_flops(device: torch.device) -> float | None:
    """Return a GPU's dense half-precision FLOP/s from its data sheet, or None for an unknown device."""
    full_name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for name, tflops in _HALF_TFLOPS.items() if name in full_name), None)


def peak_flops(device: torch.device, precision: str) -> float:
    """Return the FLOP/s that MFU is measured against. For fp8 that is the bf16 peak, as in published figures."""
    rated = None if precision == "fp32" else rated_flops(device)
    return rated or _measured_flops(device, precision)


def _measured_flops(device: torch.device, precision: str) -> float:
    """Time a large matmul, and return its FLOP/s."""
    on_gpu = device.type == "cuda"
    size = 4096 if on_gpu else 768
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(working_dtype(precision))
    times = []
    for _ in range(4):
        began = time.perf_counter()
        mpu.matmul(matrix, matrix)
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
