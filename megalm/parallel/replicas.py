"""Keeping a replicated parameter equal on all ranks that hold it, and noticing when it is not."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.contracts import LocalShard

_SMALL = 2**14  # Gradients with fewer elements travel together.


def sum_gradients(local_shards: Sequence[LocalShard]) -> None:
    """All-reduce each gradient over its `summed_over` groups, as for tied embeddings and sequence-parallel norms."""
    for turn in range(max((len(shard.summed_over) for shard in local_shards), default=0)):
        by_group = defaultdict(list)
        for shard in local_shards:
            if turn < len(shard.summed_over) and shard.tensor.grad is not None:
                by_group[shard.summed_over[turn]].append(shard.tensor.grad)
        for group, grads in by_group.items():
            _sum(grads, group)


def _sum(grads: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
    small = [grad for grad in grads if grad.numel() < _SMALL]
    flat = [torch.cat([grad.reshape(-1) for grad in small])] if small else []
    large = [grad for grad in grads if grad.numel() >= _SMALL]
    for summing in [dist.all_reduce(values, group=group, async_op=True) for values in large + flat]:
        summing.wait()
    if small:
        parts = flat[0].split([grad.numel() for grad in small])
        torch._foreach_copy_(small, [part.view_as(grad) for part, grad in zip(parts, small, strict=True)])


def _computed_by_each(shard: LocalShard) -> bool:
    group = mpu.get_model_parallel_group()
    return group in shard.copied_over and group not in shard.summed_over


def share_replicated_gradients(local_shards: Sequence[LocalShard]) -> None:
    """Average the gradients of replicated parameters over the tensor-parallel group.

    They are equal in theory. On GPUs, ranks may pick different kernels, and the copies would then drift apart.
    """
    replicated = [shard.tensor for shard in local_shards if _computed_by_each(shard)]
    if grads := [tensor.grad for tensor in replicated if tensor.grad is not None]:
        torch._foreach_div_(grads, mpu.get_model_parallel_world_size())
        _sum(grads, mpu.get_model_parallel_group())


def reduce_gradients_on_arrival(local_shards: Sequence[LocalShard], *, share: bool) -> None:
    """Do `sum_gradients`, and with `share` also `share_replicated_gradients`, in hooks, as DeepSpeed needs."""

    def total(grad: Tensor) -> Tensor:
        return mpu.reduce_from_model_parallel_region(grad.float())

    for shard in local_shards:
        if shard.summed_over:
            shard.tensor.register_hook(lambda grad: total(grad).to(grad.dtype))
        elif share and _computed_by_each(shard):
            shard.tensor.register_hook(
                lambda grad: (total(grad) / mpu.get_model_parallel_world_size()).to(grad.dtype)
            )


def find_drift(local_shards: Sequence[LocalShard]) -> str | None:
    """The first fp32 parameter on this rank whose copies differ in any bit."""
    by_group: dict[dist.ProcessGroup, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for shard in local_shards:
        if shard.copied_over:
            checksum = int(shard.tensor.detach().view(torch.int32).sum(dtype=torch.int32))
            for group in shard.copied_over:
                by_group[group][shard.name] += checksum
    drifted: set[str] = set()
    for group, checksums in by_group.items():
        sums = torch.tensor(list(checksums.values()), device=local_shards[0].tensor.device)
        dist.all_reduce(extremes := torch.stack([sums, -sums]), dist.ReduceOp.MAX, group=group)
        drifted.update(name for name, gap in zip(checksums, extremes.sum(0).tolist(), strict=True) if gap)
    return next((shard.name for shard in local_shards if shard.name in drifted), None)
