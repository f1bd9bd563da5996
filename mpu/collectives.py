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


def _group_and_size(group: dist.ProcessGroup | None) -> tuple[dist.ProcessGroup | None, int]:
    if group is None:
        return get_model_parallel_group(), get_model_parallel_world_size()
    return group, group.size()


def _start_stacking(local: Tensor, group: dist.ProcessGroup | None = None) -> Pending:
    (group, size), dtype = _group_and_size(group), local.dtype
    local = _as_sent(local)
    stacked = local.new_empty(size * local.numel())
    work = _all_gather(stacked, local.contiguous().view(-1), group=group, async_op=True)
    return _pending(work, lambda: stacked.view(size, *local.shape).view(dtype))


def _as_sent(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype.itemsize == 1 else x  # gloo knows no fp8 type.


def stack_ranks(local: Tensor) -> Tensor:
    """All-gather `local`, and stack the ranks' tensors along a new first axis."""
    return local.unsqueeze(0) if get_model_parallel_world_size() == 1 else _start_stacking(local)()


def start_concatenation(share: Tensor, axis: int, group: dist.ProcessGroup | None = None) -> Pending:
    """Start an all-gather that concatenates the ranks' shards along `axis`."""
    stacked, axis = _start_stacking(share, group), axis % share.dim()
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


def start_sequence_reduce_scatter(partial: Tensor, group: dist.ProcessGroup | None = None) -> Pending:
    """Start a reduce-scatter along the sequence axis of [batch, seq, ...]."""
    group, size = _group_and_size(group)
    shares = partial.unflatten(1, (size, divide(partial.shape[1], size))).movedim(1, 0).contiguous()
    total = shares.new_empty(shares.shape[1:])
    work = _reduce_scatter(total.view(-1), shares.view(-1), group=group, async_op=True)
    return _pending(work, lambda: total)


def start_ring_shift(outgoing: Tensor, incoming: Tensor) -> Pending:
    """Start sending `outgoing` to the next rank, and filling `incoming` from the one before. Both are contiguous."""
    group, size, rank = get_model_parallel_group(), get_model_parallel_world_size(), get_model_parallel_rank()
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, _as_sent(outgoing), group=group, group_peer=(rank + 1) % size),
            dist.P2POp(dist.irecv, _as_sent(incoming), group=group, group_peer=(rank - 1) % size),
        ]
    )

    def wait() -> Tensor:
        for work in works:
            work.wait()
        return incoming

    return wait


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


def start_row_exchange(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> Pending:
    """Start an uneven all-to-all: rank i gets the next `sent[i]` rows, and sends `received[i]` rows to this rank."""
    result = rows.new_empty(sum(received), *rows.shape[1:])
    work = dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group, async_op=True)
    return _pending(work, lambda: result)
