"""What a rank's process needs for a run: its allocator, and its process groups."""

import math
import socket
from contextlib import AbstractContextManager

import torch

import megalm.parallel
from megalm.config import Config
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import keep_freed_memory, return_freed_memory
from megalm.runtime.world import World


def tune_allocator(config: Config, device: torch.device) -> None:
    """Set the C library's allocator for a run on the CPU. It holds for the whole process, so `train` does not."""
    if device.type == "cpu" and not config.parallel.auto:  # Otherwise the backend is not known yet.
        # The gathered blocks of a sharded run would riddle a heap that is never given back.
        tune = keep_freed_memory if config.parallel.backend == "ddp" else return_freed_memory
        tune()


def process_groups(config: Config, world: World) -> AbstractContextManager[None]:
    parallel = config.parallel
    sizes = {f"{axis}_size": getattr(parallel, axis) for axis in ("pipeline", "context", "expert")}
    return megalm.parallel.process_groups(
        world, parallel.backend, parallel.tensor, shard_size=_shard_size(config, world), **sizes
    )


def _shard_size(config: Config, world: World) -> int | None:
    if config.parallel.backend != "fsdp" or not config.fsdp.sharding.startswith("hybrid"):
        return None
    if config.fsdp.shard_size:
        return config.fsdp.shard_size
    counts = world.union([world.place_among(socket.gethostname()).size])
    if len(counts) > 1 or min(counts) % config.parallel.tensor:
        raise UserError(
            f"The hosts have {counts} ranks, which make no equal groups to shard over. Set fsdp.shard_size."
        )
    return math.gcd(min(counts), world.size // config.parallel.pipeline) // config.parallel.tensor
