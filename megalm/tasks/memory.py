"""Transformer-XL's memory, between the steps of training or the batches of an evaluation."""

import torch

import mpu
from megalm.config import ModelConfig
from megalm.contracts import Batch, Shard
from megalm.tasks.slices import RankSlice


class SegmentMemory:
    """The memory of a rank's rows. A pass reads one buffer and writes another, so it may be repeated.

    The buffers always have their full length, because dropout counts keys from their start. Only the last `filled`
    positions are real.
    """

    def __init__(self, config: ModelConfig, part: RankSlice, device: torch.device) -> None:
        self.filled = 0
        self._part = part
        shape = (sum(part.sizes), config.layers, config.memory or 0, config.hidden)
        self._present, self._next = (torch.zeros(shape, device=device) for _ in range(2))

    def lend(self, batches: list[Batch]) -> list[Batch]:
        pieces = zip(self._present.split(self._part.sizes), self._next.split(self._part.sizes), strict=True)
        for batch, (present, following) in zip(batches, pieces, strict=True):
            reach = self.filled + torch.arange(batch["tokens"].shape[1], device=present.device)
            batch.update(memory=present, next_memory=following, offsets=batch["offsets"].minimum(reach))
        return batches

    def advance(self, seq_len: int) -> None:
        self._present, self._next = self._next, self._present
        self.filled = min(self.filled + seq_len, self._present.shape[2])

    def clear(self) -> None:
        self._present.zero_()
        self.filled = 0

    def shard(self, global_batch: int) -> Shard:
        rows, rest = self._part.rows, tuple(self._present.shape[1:])
        box = mpu.Box(
            "memory", (global_batch, *rest), (rows.start, 0, 0, 0), (len(rows), *rest), (0, 0, 0, 0)
        )
        return Shard(
            box,
            self._present[: len(rows)],
            mpu.get_model_parallel_rank(),
            mpu.get_model_parallel_world_size(),
        )
