"""Histograms of whole weights and gradients, from the shards that the ranks hold."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from megalm.contracts import Shard
from megalm.training.loop import Callback, Histogram, Loop
from megalm.training.step import StepResult

_POSITIVE = [1e-12 * 1.25**n for n in range(190)]
_LIMITS = [*(-limit for limit in reversed(_POSITIVE)), 0.0, *_POSITIVE, torch.finfo(torch.float32).max]


class Histograms(Callback):
    """Logs histograms of the weights, and of the gradients after clipping, every few steps."""

    def __init__(self, every: int) -> None:
        self._every = every

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if loop.is_due(self._every):
            found = self._count(loop, "weights", loop.backend.state().shards["model"])
            found |= {} if result.skipped else self._count(loop, "gradients", loop.backend.gradients())
            for callback in loop.callbacks:
                callback.on_histograms(loop.progress.step, found)

    def _count(self, loop: Loop, kind: str, shards: Sequence[Shard]) -> dict[str, Histogram]:
        names = loop.world.union(shard.box.name for shard in shards)
        table = torch.zeros(len(names), len(_LIMITS) + 2, dtype=torch.float64, device="cpu")
        rows = dict(zip(names, table, strict=True))
        for shard in shards:
            if shard.copy == 0:
                values = shard.tensor.flatten().float().nan_to_num()
                counts = torch.bucketize(values, values.new_tensor(_LIMITS)).bincount(minlength=len(_LIMITS))
                moments = torch.stack([values.sum(), values.square().sum()])
                rows[shard.box.name] += torch.cat([counts.double(), moments]).cpu()
        if names and loop.world.size > 1:
            dist.all_reduce(table, group=loop.world.group)
        found = {}
        for name, row in rows.items():
            *counts, total, squares = row.tolist()
            used = [number for number, count in enumerate(counts) if count]
            kept = slice(max(0, used[0] - 1), used[-1] + 1)
            found[f"{kind}.{name}"] = Histogram(_LIMITS[kept], counts[kept], total, squares)
        return found
