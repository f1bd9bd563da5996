"""Collectives without autograd. Unless one takes a group, it runs over the tensor-parallel group."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from mpu.groups import get_model_parallel_group, get_model_parallel_rank, get_model_parallel_world_size
from mpu.tensors import divide

# torch 2.13 deprecates the older names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

Pending = Callable[[], Tensor]  # Waits for a collective, and gives its result.


def _pending(work: dist.Work, result: Callable[[], Tensor]) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result()

    return wait


def _start_stacking(local: Tensor) -> Pending:
    size, dtype = get_model_parallel_world_size(), local.dtype
    local = local.view(torch.uint8) if dtype.itemsize == 1 else local  # gloo knows no fp8 type.
    stacked = local.new_empty(size * local.numel())
    work = _all_gather(stacked, local.contiguous().view(-1), group=get_model_parallel_group(), async_op=True)
    return _pending(work, lambda: stacked.view(size, *local.shape).view(dtype))


def stack_ranks(local: Tensor) -> Tensor:
    """All-gather `local`, and stack the ranks' tensors along a new first axis."""
    return local.unsqueeze(0) if get_model_parallel_world_size() == 1 else _start_stacking(local)()


def start_concatenation(share: Tensor, axis: int) -> Pending:
    """Start an all-gather that concatenates the ranks' shards along `axis`."""
    stacked, axis = _start_stacking(share), axis % share.dim()
    return lambda: stacked().movedim(0, axis).flatten(axis, axis + 1).contiguous()


def local_shard_of(whole: Tensor, axis: int) -> Tensor:
    """A copy of this rank's shard of `whole` along `axis`."""
    size = divide(whole.shape[axis], get_model_parallel_world_size())
    return whole.narrow(axis, get_model_parallel_rank() * size, size).clone(
        memory_format=torch.contiguous_format
    )


def start_all_reduce(partial: Tensor) -> Pending:
    """Start an all-reduce in place. `partial` must be contiguous."""
    return _pending(
        dist.all_reduce(partial, group=get_model_parallel_group(), async_op=True), lambda: partial
    )


def start_sequence_reduce_scatter(partial: Tensor) -> Pending:
    """Start a reduce-scatter along the sequence axis of [batch, seq, ...]."""
    size = get_model_parallel_world_size()
    shares = partial.unflatten(1, (size, divide(partial.shape[1], size))).movedim(1, 0).contiguous()
    total = shares.new_empty(shares.shape[1:])
    work = _reduce_scatter(total.view(-1), shares.view(-1), group=get_model_parallel_group(), async_op=True)
    return _pending(work, lambda: total)


def start_reduce_scatter(flat: Tensor, group: dist.ProcessGroup) -> list[dist.Work]:
    """Start a reduce-scatter of `flat` over `group`, in place. Only this rank's shard of it is then valid."""
    if _travels_by_gloo(flat, group):  # Its reduce-scatter is an all-reduce of a copy.
        return [dist.all_reduce(flat, group=group, async_op=True)]
    return [_reduce_scatter(flat.chunk(group.size())[group.rank()], flat, group=group, async_op=True)]


def start_all_gather(flat: Tensor, group: dist.ProcessGroup) -> list[dist.Work]:
    """Start an all-gather over `group` that fills `flat` in place from each rank's shard of it."""
    shares = flat.chunk(group.size())
    if _travels_by_gloo(flat, group):  # Its all-gather goes through a second buffer of the whole size.
        return [
            dist.broadcast(share, group=group, group_src=rank, async_op=True)
            for rank, share in enumerate(shares)
        ]
    return [_all_gather(flat, shares[group.rank()], group=group, async_op=True)]


def _travels_by_gloo(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    return f"{tensor.device.type}:gloo" in dist.get_backend_config(group)


def all_to_all(parts: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """An all-to-all: slice i of the first axis goes to rank i, and is replaced by that rank's slice for this one."""
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=group)
    return received


def exchange_rows(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> Tensor:
    """An uneven all-to-all: rank i gets the next `sent[i]` rows, and sends `received[i]` rows to this rank."""
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result
