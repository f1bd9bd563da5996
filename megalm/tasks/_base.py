"""What the tasks share: a rank reads its slice of each batch ahead of time, and hands it to its tensor group."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import mpu
from data_utils.prefetch import Prefetcher
from data_utils.sampling import IGNORE_INDEX
from megalm.config import Config
from megalm.contracts import Batch, LossTerm, Shard
from megalm.tasks._slices import RankSlice, rank_slice
from megalm.timers import PhaseTimers

Rows = dict[str, Tensor]


class TokenTask:
    """Most of a `Task` whose loss is a sum over the labels that are not ignored."""

    terms: Sequence[LossTerm] = (LossTerm("lm"),)

    def __init__(self, config: Config, device: torch.device, timers: PhaseTimers | None = None) -> None:
        self._config = config
        self._device = device
        self._timers = timers or PhaseTimers(torch.device("cpu"))
        self._prefetcher: Prefetcher[Rows] | None = None

    def _read_step(self, step: int) -> Rows:
        """This rank's rows of a step. It runs on the first rank of a tensor group, in a thread."""
        raise NotImplementedError

    def _prefetched(self, step: int) -> Rows | None:
        if mpu.get_model_parallel_rank():
            return None
        self._prefetcher = self._prefetcher or Prefetcher(self._read_step, self._config.data.prefetch)
        with self._timers.phase("reading"):
            return self._prefetcher.get(step)

    def _keys(self, step: int, part: RankSlice) -> Rows:
        """What decides dropout: each row's key, and the step's."""
        step_key = torch.tensor(mpu.make_key(self._config.run.seed, "dropout", step), device="cpu")
        keys = mpu.index_keys(step_key, sum(part.sizes), part.rows.start)
        return {"keys": keys, "step_keys": mpu.fold_keys(step_key, 0).expand_as(keys)}

    def _slice_of(self, batch: int, micro_batch: int | None = None) -> RankSlice:
        rank, ranks = mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
        return rank_slice(batch, micro_batch or self._config.train.micro_batch, rank, ranks)

    def _hand_on(self, fields: list[str], rows: Mapping[str, Tensor] | None, part: RankSlice) -> list[Batch]:
        shared = mpu.broadcast_data(fields, rows, torch.int64, device=self._device)
        pieces = zip(*(shared[name].split(part.sizes) for name in fields), strict=True)
        return [dict(zip(fields, piece, strict=True)) for piece in pieces]

    def counts(self, batch: Batch) -> Tensor:
        return (batch["labels"] != IGNORE_INDEX).sum().view(1)

    def finish_step(self, ran: bool) -> None:
        pass

    def shards(self) -> list[Shard]:
        return []

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None
