"""The process groups that a backend runs in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

import mpu
from megalm.errors import exit_status
from megalm.world import PATIENCE, World, join_ranks, stay_on_loopback


@contextmanager
def process_groups(world: World, backend: str, tensor: int = 1, **sizes: Any) -> Iterator[None]:
    """`sizes` are those of `mpu.initialize_model_parallel`."""
    alone = backend != "ddp" and not dist.is_initialized()
    if alone:  # FSDP and DeepSpeed need a process group, even for one rank.
        stay_on_loopback()
        join_ranks(world.device, dist.HashStore(), 0, 1)
    mpu.initialize_model_parallel(tensor, timeout=PATIENCE, **sizes)
    crashed = False
    try:
        yield
    except BaseException as error:
        crashed = exit_status(error) is None
        raise
    finally:
        # After a crash, peers may be gone, and closing a group with work in flight can block.
        if not crashed or world.size == 1:
            mpu.destroy_model_parallel()
        if alone:
            dist.destroy_process_group()
