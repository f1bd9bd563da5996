"""What the machine offers, and settings that get the most from it."""

import ctypes
import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES = {"fp32": torch.float32, **HALF_TYPES}

# Dense half-precision TFLOP/s from NVIDIA's data sheets, by the first part of the name that matches.
_HALF_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def cpu_cores() -> list[int]:
    """Those that this process may use."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, only to fault them in again the next step."""
    _tune_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """Have glibc hand every large block back at once, where it would learn to keep those of up to 32 MiB."""
    _tune_malloc({_M_MMAP_THRESHOLD: 2**20})


def _tune_malloc(settings: dict[int, int]) -> None:
    with suppress(OSError, AttributeError):  # Another C library.
        for name, value in settings.items():
            ctypes.CDLL("libc.so.6").mallopt(name, value)


def peak_memory(device: torch.device) -> int:
    """In bytes: the most that tensors have taken on a GPU, or that this process has held on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # Its getrusage would include the peak of the launcher.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory_in_use(device: torch.device) -> int:
    """As `peak_memory`, but now. Where the system does not tell, it is the peak."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    return peak_memory(device)


def peak_flops(device: torch.device, precision: str) -> float:
    """A known GPU's rated FLOP/s, or else the rate of a matrix product measured here and now."""
    on_gpu = device.type == "cuda"
    if on_gpu and precision != "fp32":
        for name, tflops in _HALF_TFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return tflops * 1e12
    size = 4096 if on_gpu else 256 if precision == "fp16" else 768
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(DTYPES[precision])
    product, times = torch.empty_like(matrix), []
    for _ in range(4):
        began = time.perf_counter()
        torch.mm(matrix, matrix, out=product)
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
