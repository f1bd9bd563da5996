"""A model that is ready to use, and its predictions for a whole split."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

import mpu
from megalm.frontends.experiment.data import canonical_split
from megalm.frontends.experiment.model import Model
from megalm.frontends.experiment.setup import Setup
from megalm.runtime import generators
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)


def token_metrics(
    predictions: Sequence[Sequence[int]], golds: Sequence[Sequence[int]], unknown: int | None
) -> dict[str, float]:
    """Position by position. The `unknown` token matches nothing."""
    hits = [
        sum(a == b != unknown for a, b in zip(*pair, strict=False))
        for pair in zip(predictions, golds, strict=True)
    ]
    spans = [max(len(one), len(other)) for one, other in zip(predictions, golds, strict=True)]
    right = sum(hits)
    recall, precision = right / max(1, sum(map(len, golds))), right / max(1, sum(map(len, predictions)))
    metrics = {
        "seq_acc": sum(hit == span for hit, span in zip(hits, spans, strict=True)) / len(golds),
        "acc": right / max(1, sum(spans)),
        "recall": recall,
        "precision": precision,
        "f1": 2 * recall * precision / (recall + precision or 1),
    }
    return {name: round(value, 4) for name, value in metrics.items()}


@dataclass(frozen=True)
class Predictions:
    """In the order of the split. In a decoder-only model's `texts`, the prompt comes first."""

    texts: list[str]
    metrics: dict[str, float]
    batch_size: int


class LoadedTrainer:
    """All ranks must make the same calls, and get the same results. `step` is that of the weights."""

    def __init__(self, setup: Setup, model: Model, step: int) -> None:
        self.model, self.step, self.dl_factory = model, step, setup.data
        self.tokenizer, self.max_length = model.tokenizer, setup.trainer.generation_max_length
        self._setup = setup

    def _limit(self, prompt: Sequence[int]) -> int:
        """As in transformers, the length counts the prompt or the decoder's first token."""
        return self.max_length - (len(prompt) if self.dl_factory.is_decoder_only else 1)

    @torch.no_grad()
    def generate(self, sources: Sequence[str]) -> list[str]:
        """Return the generated text for each source, without the prompt."""
        prompts = list(map(self.dl_factory.prompt, sources))
        return [
            self.tokenizer.decode(ids).strip()
            for ids in self.model.generate(prompts, list(map(self._limit, prompts)))
        ]

    def predict(self, split: str, *, generate: bool = True, purpose: str = "prediction") -> Predictions:
        """Compute the loss on a split and, with `generate`, also its predictions and their token metrics.

        `purpose` names the work in the search for a batch size that fits into memory.
        """
        setup, trainer, split = self._setup, self._setup.trainer, canonical_split(split)
        items, began = setup.each(lambda: self.dl_factory.encoded(split)), time.perf_counter()
        ranks, target = mpu.get_data_parallel_world_size(), trainer.target_eval_batch_size
        wanted = -(-target // ranks) if target else trainer.per_device_eval_batch_size

        cramped = generate * sum(len(item.gold) > self._limit(item.prompt) for item in items)
        if cramped and (notice := (split, self.max_length)) not in setup.told:
            setup.told.add(notice)
            _log.warning(
                "trainer.generation_max_length (%d) leaves no room for %d target(s) of %s, which cannot be right.",
                self.max_length,
                cramped,
                split,
            )

        def work(size: int) -> tuple[int, list[Any]]:
            return size, self._own_share(split, size, generate)

        with generators.preserved():
            name = f"batch size for {purpose}"
            searches = trainer.auto_compute_batch_size
            size, share = setup.limits.fit(name, wanted, work) if searches else work(wanted)
        of_replicas = setup.world.gather(share)[:: mpu.get_model_parallel_world_size()]
        batches = sorted(chain(*of_replicas), key=lambda batch: batch["numbers"])
        if not (labels := sum(batch["labels"] for batch in batches)):
            raise UserError(f"The split {split} has no targets: every label of its batches is -100.")
        metrics = {"loss": sum(batch["loss"] for batch in batches if batch["labels"]) / labels}
        texts = []
        if generate:
            by_number = {
                n: ids for batch in batches for n, ids in zip(batch["numbers"], batch["new"], strict=True)
            }
            written = [by_number[number] for number in range(len(items))]
            metrics |= token_metrics(written, [item.gold for item in items], self.tokenizer.unk_id)
            texts = [
                (self.prefix(item.prompt) + self.tokenizer.decode(new).strip()).strip()
                for item, new in zip(items, written, strict=True)
            ]
        facts = {"runtime": round(time.perf_counter() - began, 3), "num_samples": len(items)}
        return Predictions(texts, metrics | facts, size)

    def prefix(self, prompt: Sequence[int]) -> str:
        """Return the text that precedes a prediction: the prompt for a decoder-only model, and else nothing."""
        return f"{self.tokenizer.decode(prompt).strip()} " if self.dl_factory.is_decoder_only else ""

    @torch.no_grad()
    def _own_share(self, split: str, size: int, generate: bool) -> list[dict[str, Any]]:
        model, items = self.model, self.dl_factory.encoded(split)
        order = sorted(range(len(items)), key=lambda n: (-len(items[n].prompt), -len(items[n].labels)))
        turns = range(0, len(order), size)[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]
        model.module.eval()
        share = []
        for numbers in (order[first : first + size] for first in turns):
            own = [items[number] for number in numbers]
            batch = {name: values.to(model.device) for name, values in self.dl_factory.collate(own).items()}
            labels, prompts = model.count_labels(batch), [item.prompt for item in own]
            new = model.generate(prompts, list(map(self._limit, prompts))) if generate else None
            share.append(
                {
                    "numbers": numbers,
                    "loss": float(model.loss(batch, model.module)) * labels,
                    "labels": labels,
                    "new": new,
                }
            )
            self._setup.world.tick()
        return share
