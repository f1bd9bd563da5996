"""Choosing each rank's GPU, and checking the choices across ranks."""

import logging
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from megalm.runtime.environment import RankEnvironment
from megalm.runtime.errors import UserError
from megalm.runtime.world import World

_log = logging.getLogger(__name__)


class _RankGpus(NamedTuple):
    """The GPU that a rank uses and those that it sees. They are UUIDs, since each rank numbers its GPUs from 0."""

    host: str
    own: str
    visible: Sequence[str]


def check_gpus(ranks_here: int) -> None:
    if torch.cuda.is_available() and ranks_here > torch.cuda.device_count():
        raise UserError(
            f"{socket.gethostname()} has {torch.cuda.device_count()} GPU(s), too few for {ranks_here} ranks. "
            'Start fewer, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )


def choose_device(env: RankEnvironment) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if env.launcher in ("slurm", "openmpi"):  # A task may see all of its host's GPUs, or only its own.
        return torch.device("cuda", env.local_rank % torch.cuda.device_count())
    check_gpus(env.local_rank + 1)
    return torch.device("cuda", env.local_rank)


def _examine_gpus(world: World, examine: Callable[[Sequence[_RankGpus]], str | None]) -> str | None:
    """Run `examine` on rank 0, with the GPUs of all ranks. All ranks get its warning or its error."""
    if world.device.type != "cuda" or world.size == 1:
        return None
    visible = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(torch.cuda.device_count())]
    own = _RankGpus(socket.gethostname(), visible[world.device.index], visible)
    ranks = [_RankGpus(*gpus) for gpus in world.gather_on_first(own)]
    return world.first(lambda: examine(ranks))


def check_devices(world: World) -> None:
    """Refuse two ranks on one GPU, as NCCL would with a less clear message. All ranks must call it."""
    if problem := _examine_gpus(world, _check_gpus_of_ranks):
        _log.warning(problem)


def _check_gpus_of_ranks(ranks: Sequence[_RankGpus]) -> str | None:
    first_user: dict[tuple[str, str], int] = {}
    for rank, gpus in enumerate(ranks):
        if (other := first_user.setdefault((gpus.host, gpus.own), rank)) != rank:
            raise UserError(
                f"Ranks {other} and {rank} would share a GPU on {gpus.host}, where rank {rank} sees "
                f"{len(gpus.visible)}. Start one task for each GPU, as with --ntasks-per-node 8 --gpus-per-node 8."
            )
    return _describe_hidden_gpus(ranks)


def hidden_gpus(world: World) -> str | None:
    """Return a warning if some rank cannot see the GPU of a peer on its host. All ranks must call it."""
    return _examine_gpus(world, _describe_hidden_gpus)


def _describe_hidden_gpus(ranks: Sequence[_RankGpus]) -> str | None:
    in_use: dict[str, set[str]] = {}
    for gpus in ranks:
        in_use.setdefault(gpus.host, set()).add(gpus.own)
    for rank, gpus in enumerate(ranks):
        if not in_use[gpus.host] <= set(gpus.visible):
            return (
                f"Rank {rank} cannot see the GPUs of the other ranks on {gpus.host}, so NCCL may fail or do without "
                "NVLink. Under srun, use --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none."
            )
    return None
