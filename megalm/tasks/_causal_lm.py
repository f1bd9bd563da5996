"""Next-token prediction on packed windows of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import mpu
from data_utils.prefetch import Prefetcher
from data_utils.sampling import IGNORE_INDEX, Blend, PackedWindows
from megalm.config import Config
from megalm.contracts import Batch, LossTerm
from megalm.corpora import Corpora, DataPosition
from megalm.errors import UserError
from megalm.nn import document_mask
from megalm.tasks._slices import RankSlice, rank_slice


class CausalLMTask:
    """A `Task`. The batch of step n is the n-th run of `global_batch` samples of the blend."""

    terms: Sequence[LossTerm] = (LossTerm("lm"),)

    def __init__(self, config: Config, corpora: Corpora, device: torch.device) -> None:
        self._config = config
        self._corpora = corpora
        self._device = device
        self._vocab_size = config.model.vocab_size or corpora.tokenizer.vocab_size
        self._position = DataPosition(config, corpora)
        self._slice = self._slice_of(config.global_batch)
        self._prefetcher: Prefetcher[dict[str, Tensor]] | None = None
        optional = {"positions": config.data.reset_positions, "documents": config.data.reset_attention}
        self._fields = ["tokens", "labels", *(name for name, wanted in optional.items() if wanted)]

    def micro_batches(self, step: int) -> list[Batch]:
        rows = None
        if mpu.get_model_parallel_rank() == 0:
            self._prefetcher = self._prefetcher or Prefetcher(self._read_step, self._config.data.prefetch)
            rows = self._prefetcher.get(step)
        return self._hand_on([*self._fields, "keys"], rows, self._slice)

    def _read_step(self, step: int) -> dict[str, Tensor]:
        rows = self._read(self._position.blend, self._position.first_sample(step), self._slice)
        step_key = torch.tensor(mpu.make_key(self._config.run.seed, "dropout", step), device="cpu")
        return {**rows, "keys": mpu.index_keys(step_key, len(rows["tokens"]), self._slice.rows.start)}

    def evaluation_sets(self, split: str) -> Mapping[str, Iterator[Batch]]:
        limit = self._config.train.eval_samples if split == "valid" else None
        sources = self._corpora.valid if split == "valid" else self._corpora.test
        return {name: self._evaluation_batches(windows, limit) for name, windows in sources.items()}

    def _evaluation_batches(self, windows: PackedWindows, limit: int | None) -> Iterator[Batch]:
        count, stride = min(len(windows), limit or len(windows)), self._config.global_batch
        for first in range(0, count, stride):
            part = self._slice_of(min(stride, count - first))
            rows = self._read(windows, first, part) if mpu.get_model_parallel_rank() == 0 else None
            yield from self._hand_on(self._fields, rows, part)

    def _slice_of(self, batch: int) -> RankSlice:
        rank, ranks = mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
        return rank_slice(batch, self._config.train.micro_batch, rank, ranks)

    def _read(self, samples: Blend | PackedWindows, first: int, part: RankSlice) -> dict[str, Tensor]:
        indices = [first + row for row in part.rows] + [first] * part.filler
        rows = samples.read(indices)
        self._check_ids(rows, samples, indices)
        if part.filler:
            rows["labels"][-1] = IGNORE_INDEX
        return {name: torch.from_numpy(values) for name, values in rows.items()}

    def _check_ids(
        self, rows: Mapping[str, np.ndarray], samples: Blend | PackedWindows, indices: list[int]
    ) -> None:
        """On the host, where the message can name the id and its corpus."""
        ids = np.hstack([rows["tokens"], np.where(rows["labels"] == IGNORE_INDEX, 0, rows["labels"])])
        for row, column in np.argwhere((ids < 0) | (ids >= self._vocab_size))[:1]:
            source = (
                samples.sources[samples.locate(indices[row])[0]] if isinstance(samples, Blend) else samples
            )
            raise UserError(
                f"{source.name} holds the token id {ids[row, column]}, outside the vocabulary of "
                f"{self._vocab_size} tokens. Set data.tokenizer to the one that it was made with."
            )

    def _hand_on(self, fields: list[str], rows: Mapping[str, Tensor] | None, part: RankSlice) -> list[Batch]:
        shared = mpu.broadcast_data(fields, rows, torch.int64, device=self._device)
        pieces = zip(*(shared[name].split(part.sizes) for name in fields), strict=True)
        return [dict(zip(fields, piece, strict=True)) for piece in pieces]

    def counts(self, batch: Batch) -> Tensor:
        return (batch["labels"] != IGNORE_INDEX).sum().view(1)

    def loss_sums(self, model: nn.Module, batch: Batch) -> Tensor:
        training = "keys" in batch
        return model(
            batch["tokens"],
            batch.get("positions"),
            document_mask(batch["documents"]) if "documents" in batch else None,
            labels=batch["labels"],
            keys=batch.get("keys"),
            label_smoothing=self._config.train.label_smoothing if training else 0.0,
        ).view(1)

    def state_dict(self, step: int) -> dict[str, Any]:
        return self._position.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()  # What was read ahead is of the old position.
        self._position.load_state_dict(state)

    def epochs(self, step: int) -> dict[str, float]:
        """How many times each source will have been read after `step`."""
        repeats = self._position.blend.repeats(self._position.first_sample(step + 1))
        return dict(zip(self._corpora.train, repeats, strict=True))

    def close(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None
