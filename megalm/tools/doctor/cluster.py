"""The hosts' versions and devices, the paths that they must share, and the bandwidth between the ranks."""

import os
import platform
import shutil
import socket
import statistics
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import megalm
from megalm.runtime.environment import tuning_variables
from megalm.runtime.files import becomes_visible
from megalm.runtime.hardware import cpu_cores
from megalm.runtime.launch import hidden_gpus
from megalm.runtime.world import World

_PACKAGES = ("torch", "numpy", "safetensors", "tokenizers", "deepspeed", "apex", "bitsandbytes", "wandb")
_SIZES = {"cpu": (4, 2**20, 2**24), "cuda": (4, 2**20, 2**28)}
_ROUNDS = 5


def examine_cluster(world: World, paths: Sequence[str]) -> dict[str, Any]:
    """Return the findings as JSON data, the same on every rank. "problems" lists what would harm a job."""
    hosts: dict[str, dict[str, Any]] = {}
    for rank, facts in enumerate(world.gather(_this_host())):
        hosts.setdefault(facts["host"], {**facts, "ranks": []})["ranks"].append(rank)
    problems = _differences(hosts)
    problems += [f"{name} has GPUs that torch cannot use." for name in hosts if hosts[name]["idle_gpus"]]
    if hidden := hidden_gpus(world):
        problems.append(hidden)
    problems += [problem for path in paths for problem in _check_path(world, Path(path).expanduser())]
    speeds = [_time_all_reduce(world, size) for size in _SIZES[world.device.type]] if world.size > 1 else []
    if not all(speed["right"] for speed in speeds):
        problems.append("An all-reduce gave a wrong sum. Suspect the hardware.")
    return {
        "hosts": list(hosts.values()),
        "device": world.device.type,
        "all_reduce": speeds,
        "problems": problems,
    }


def _this_host() -> dict[str, Any]:
    # GPU memory is rounded to whole GiB, so that hosts with the same GPUs compare as equal.
    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    versions = {"python": platform.python_version(), "megalm": megalm.__version__}
    versions |= {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    if gpus:
        versions |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return {
        "host": socket.gethostname(),
        "versions": versions,
        "gpus": [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus],
        "idle_gpus": os.path.exists("/dev/nvidiactl") and not gpus and not hidden,
        "cores": len(cpu_cores()),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "paths": {
            "python": sys.executable,
            "megalm": str(Path(megalm.__file__).parent),
            "working_folder": os.getcwd(),
            "compiler": shutil.which(os.environ.get("CXX", "c++")),
        },
        "variables": tuning_variables(),
    }


def _differences(hosts: dict[str, dict[str, Any]]) -> list[str]:
    tables = {
        name: {**host["versions"], "the GPU": ", ".join(sorted(set(host["gpus"]))) or None}
        for name, host in hosts.items()
    }
    problems = []
    for key in dict.fromkeys(key for table in tables.values() for key in table):
        examples = {table.get(key) or "missing": name for name, table in reversed(tables.items())}
        if len(examples) > 1:
            values = [f"{value} on {name}" for value, name in reversed(examples.items())]
            problems.append(f"{key} is {' but '.join(values)}.")
    return problems


def _check_path(world: World, path: Path) -> list[str]:
    """Check that all hosts can read `path`. If it is a writable folder, they must see a file that rank 0 creates."""

    def make_probe() -> str:
        probe = path / f".megalm-doctor-{os.urandom(8).hex()}"
        try:
            probe.touch()
        except OSError:
            return str(path)
        return str(probe)

    probe, host = Path(world.first(make_probe)), socket.gethostname()
    problem = None
    if not os.access(path, os.R_OK):
        problem = f"{host} cannot read {path}."
    elif not becomes_visible(probe):
        problem = f"{path} on {host} is not the folder that rank 0 sees."
    problems = world.gather(problem)
    if world.rank == 0 and probe != path:
        probe.unlink()
    world.tick()
    return list(dict.fromkeys(filter(None, problems)))


def _time_all_reduce(world: World, size: int) -> dict[str, Any]:
    values, seconds = torch.empty(size // 4, device=world.device), []
    for _ in range(1 + _ROUNDS):  # The first one makes the connections.
        values.fill_(world.rank + 1)[0].item()  # Reading a value waits for the device.
        world.gather(None)  # A barrier.
        began = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        seconds.append(time.perf_counter() - began)
        world.tick()
    right = bool((values == world.size * (world.size + 1) // 2).all())
    times, rights = zip(*world.gather([statistics.median(seconds[1:]), right]), strict=True)
    # The bus bandwidth of nccl-tests, which is what each link of a ring carries.
    bus_rate = 2 * (world.size - 1) / world.size * size / max(times)
    return {
        "bytes": size,
        "ms": round(1000 * max(times), 3),
        "bus_gb_per_s": round(bus_rate / 1e9, 3),
        "right": all(rights),
    }
