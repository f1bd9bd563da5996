"""Activation checkpointing: save a function's inputs, and run it again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from mpu.collectives import stack_ranks
from mpu.groups import get_model_parallel_rank, get_model_parallel_world_size
from mpu.rng import get_rng_tracker

_partition = False


def partition_activations_in_checkpoint(flag: bool) -> None:
    """Have each tensor rank keep only a shard of the activations that `checkpoint` saves.

    Those activations must be the same on all tensor ranks, as they are between transformer blocks.
    """
    global _partition
    _partition = flag


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)`, saving only `args`. The backward pass runs it again with the same random numbers."""
    partition = _partition and get_model_parallel_world_size() > 1
    with torch.autograd.graph.saved_tensors_hooks(_keep_share, _join_shares) if partition else nullcontext():
        return torch.utils.checkpoint.checkpoint(replaying(function), *args, use_reentrant=False)


def replaying(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that each call after the first rewinds the RNG tracker.

    Another library's activation checkpointing needs this, since it rewinds only torch's own generators.
    """
    first: list[dict[str, Tensor]] = []

    def run(*args: Any) -> Any:
        if not first:
            first.append(get_rng_tracker().get_states())
            return function(*args)
        with _tracker_at(first[0]):
            return function(*args)

    return run


@contextmanager
def _tracker_at(states: dict[str, Tensor]) -> Iterator[None]:
    tracker = get_rng_tracker()
    present = tracker.get_states()
    tracker.set_states(states)
    try:
        yield
    finally:
        tracker.set_states(present)


def _keep_share(saved: Tensor) -> tuple[Tensor, torch.Size | None]:
    size = get_model_parallel_world_size()
    if saved.grad_fn is None or saved.numel() % size:  # A leaf stays alive anyway.
        return saved.detach(), None
    return saved.detach().reshape(size, -1)[get_model_parallel_rank()].clone(), saved.shape


def _join_shares(kept: tuple[Tensor, torch.Size | None]) -> Tensor:
    share, shape = kept
    return share if shape is None else stack_ranks(share).view(shape)
