"""The process groups that a backend runs in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

import mpu
from megalm.runtime.world import PATIENCE, World, join_ranks, stay_on_loopback


@contextmanager
def process_groups(world: World, backend: str, tensor: int = 1, **sizes: Any) -> Iterator[None]:
    """Create mpu's process groups for the length of a job. `sizes` go to `mpu.initialize_model_parallel`."""
    alone = backend != "ddp" and not dist.is_initialized()
    if alone:  # FSDP and DeepSpeed need a process group, even for one rank.
        stay_on_loopback()
        join_ranks(world.device, dist.HashStore(), 0, 1)
    mpu.initialize_model_parallel(tensor, timeout=PATIENCE, **sizes)
    finished = False
    try:
        mpu.warm_up_groups(world.device)
        yield
        finished = True
    finally:
        # An error may be this rank's alone, and the others wait in a collective until they hear of it.
        mpu.destroy_model_parallel(wait=finished or world.size == 1)
        if alone:
            dist.destroy_process_group()
