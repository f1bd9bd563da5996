"""What the tasks share: one rank prefetches its rows of each batch, and broadcasts them to its tensor group."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import mpu
from data_utils.prefetch import Prefetcher
from data_utils.sampling import IGNORE_INDEX
from data_utils.storage import is_url
from megalm.config import Config
from megalm.contracts import Batch, Shard, Task
from megalm.corpora import Corpora
from megalm.runtime.errors import UserError
from megalm.runtime.generators import dropout_keys
from megalm.runtime.timers import PhaseTimers
from megalm.tasks.objective import Objective
from megalm.tasks.slices import RankSlice, default_micro_batch, rank_slice

Rows = dict[str, Tensor]

_STEPS_AHEAD = 2


class Sample(NamedTuple):
    """One row of a step's global batch."""

    tokens: np.ndarray  # The decoder's input.
    labels: np.ndarray
    # For each label: its file, its document there, and its offset in that document if it has one. All count from 0.
    origins: Sequence[tuple[str, int, int | None]]
    encoder_tokens: Sequence[int] | None = None


class TokenTask(Task):
    """The base of tasks whose loss is a sum over the tokens that have labels."""

    _corpora: Corpora

    def __init__(self, config: Config, device: torch.device, timers: PhaseTimers | None = None) -> None:
        self.objective = Objective(config)
        self.terms = self.objective.terms
        self._config = config
        self._device = device
        self._timers = timers or PhaseTimers(torch.device("cpu"))
        self._prefetcher: Prefetcher[list[Rows]] | None = None

    def _read_step(self, step: int) -> list[Rows]:
        """This rank's micro-batches of a step. It runs on the first rank of a tensor group, in a thread."""
        raise NotImplementedError

    def _prefetched(self, step: int) -> list[Rows] | None:
        if mpu.get_model_parallel_rank():
            return None
        if self._prefetcher is None:
            is_remote = any(is_url(path) for source in self._config.data.train for path in source.path)
            stated = self._config.data.prefetch
            default = 0 if self._device.type == "cpu" and not is_remote else _STEPS_AHEAD
            self._prefetcher = Prefetcher(self._read_step, default if stated is None else stated)
        with self._timers.phase("reading"):
            return self._prefetcher.get(step)

    def _keys(self, step: int, part: RankSlice) -> Rows:
        """The RNG keys for dropout: one for each row, and one for the step."""
        keys, step_key = dropout_keys(self._config.run.seed, step, part.rows.start, sum(part.sizes))
        return {"keys": keys, "step_keys": step_key.expand_as(keys)}

    @property
    def _replicas(self) -> int:
        """The ranks of a context group take the same rows."""
        return mpu.get_data_parallel_world_size() // mpu.get_context_parallel_world_size()

    def _slice_of(self, batch: int, micro_batch: int | None = None, length: int | None = None) -> RankSlice:
        rank, config = mpu.get_data_parallel_rank() // mpu.get_context_parallel_world_size(), self._config
        size = micro_batch or config.micro_batch(length)
        size = size or default_micro_batch(batch, self._replicas, config.parallel.pipeline)
        return rank_slice(batch, size, rank, self._replicas)

    @staticmethod
    def _split(rows: Rows, part: RankSlice) -> list[Rows]:
        pieces = zip(*(values.split(part.sizes) for values in rows.values()), strict=True)
        return [dict(zip(rows, piece, strict=True)) for piece in pieces]

    def _broadcast(self, fields: Sequence[str], own: Sequence[Rows] | None, part: RankSlice) -> list[Batch]:
        """Broadcast the micro-batches of the tensor group's first rank to all its ranks' devices."""
        names = [{name: f"{number}.{name}" for name in fields} for number in range(len(part.sizes))]
        flat = {
            key: rows[name]
            for rows, keys in zip(own or (), names, strict=False)
            for name, key in keys.items()
        }
        shared = mpu.broadcast_data(
            [key for keys in names for key in keys.values()], flat, torch.int64, device=self._device
        )
        return [{name: shared[key] for name, key in keys.items()} for keys in names]

    def describe(self, steps: int) -> list[str]:
        """The log lines that describe the data of a run with that many steps."""
        raise NotImplementedError

    def epochs(self, step: int) -> dict[str, float]:
        """How many times each source will have been read after `step`."""
        raise NotImplementedError

    def preview(self, count: int) -> list[dict[str, Any]]:
        """The first examples of training, as text."""
        raise NotImplementedError

    @property
    def config(self) -> Config:
        return self._config

    @property
    def corpora(self) -> Corpora:
        return self._corpora

    def sources_of(self, step: int) -> list[str]:
        """The name of the source of each row of a step's global batch."""
        raise NotImplementedError

    def sample(self, step: int, row: int) -> Sample:
        """Read one row of a step's global batch, whichever rank trains on it."""
        raise NotImplementedError

    def metric_names(self) -> list[str]:
        """The names of the metrics that a validation gives."""
        raise NotImplementedError

    @property
    def typical_length(self) -> int:
        return self._config.data.seq_len

    def _domains(self, corpora: Collection[str]) -> dict[str, int]:
        """The class of each training corpus, numbered by first appearance."""
        domains = self._config.loss.domains
        if domains and set(domains) != set(corpora):
            raise UserError(
                f"loss.domains must label just the training corpora, which are {', '.join(corpora)}."
            )
        labels = list(dict.fromkeys(domains.values()))
        return {name: labels.index(label) for name, label in domains.items()}

    def _run(self, model: Any, batch: Batch, **options: Any) -> Any:
        """Call the model on a batch's inputs and labels."""
        raise NotImplementedError

    def _before_step(self, batches: list[Batch]) -> list[Batch]:
        for loss in self.objective.losses:
            loss.before_step(batches)
        return batches

    def loss_sums(self, model: nn.Module, batch: Batch) -> Tensor:
        """A validation or test batch has no RNG keys, and gets only the plain cross entropy."""
        if "keys" in batch:
            return self.objective.sums(self._run, model, batch)
        return self._run(model, batch).view(1)

    def counts(self, batch: Batch) -> Tensor:
        if "keys" in batch:
            return torch.stack(self.objective.counts(batch))
        return (self.objective.context_shard(batch)["labels"] != IGNORE_INDEX).sum().view(1)

    def finish_step(self, ran: bool) -> None:
        pass

    def after_update(self) -> None:
        for loss in self.objective.losses:
            loss.after_update()

    def summarize(self, tallies: Sequence[int]) -> dict[str, float]:
        return {name: value for loss in self.objective.losses for name, value in loss.metrics().items()}

    def shards(self) -> list[Shard]:
        return [shard for loss in self.objective.losses for shard in loss.shards()]

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None


def metric_names(metric: str, sources: Collection[str]) -> list[str]:
    """The name of the metric over all sources and, if there are several, its name for each."""
    by_source = [f"{metric}/{name}" for name in sources if len(sources) > 1]
    return [metric, *by_source] if sources else []
