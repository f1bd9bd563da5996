"""What a group of loss terms is, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mpu
from data_utils.sampling import IGNORE_INDEX
from megalm.contracts import Batch, LossTerm
from megalm.models import Decoder
from megalm.nn import Notes

# `run(model, batch, **options)` calls a model on a batch's inputs, as its task does.
Run = Callable[..., Any]

_CHUNK_LOGITS = 2**23


@dataclass(frozen=True)
class Outcome:
    """A pass, seen from inside the model, where its parameters are whole. `hidden` is [batch, seq, hidden]."""

    model: Decoder
    batch: Batch
    hidden: Tensor
    notes: Notes
    run: Run
    label_smoothing: float
    temperature: float

    def cross_entropy(self, hidden: Tensor, labels: str = "labels") -> Tensor:
        return self.model.embedding.loss_sum(
            hidden, self.batch[labels], self.label_smoothing, self.temperature
        )

    def calibrated(self, value: Tensor) -> Tensor:
        """Times the learned temperature, if there is one."""
        learned = self.model.embedding.temperature
        return value if learned is None else value * learned[0].float()

    def state(self, layer: int, stack: str = "decoder") -> Tensor:
        return self.notes.kinds["states"][stack, layer, "output"]

    def over_logits(self, function: Callable[..., Tensor], hidden: Tensor, *others: Tensor) -> Tensor:
        """The sum over scored tokens of `function(untempered logits, *others)`, made a chunk at a time."""
        embedding = self.model.embedding

        def chunk_sum(hidden: Tensor, scored: Tensor, *others: Tensor) -> Tensor:
            return (function(embedding.logits(hidden, tempered=False).float(), *others) * scored).sum()

        rows = max(1, _CHUNK_LOGITS // embedding.vocab_size)
        chunks = (x.flatten(0, 1).split(rows) for x in (hidden, scored(self.batch), *others))
        return torch.stack([mpu.checkpoint(chunk_sum, *own) for own in zip(*chunks, strict=True)]).sum()


def scored(batch: Batch) -> Tensor:
    return batch["labels"] != IGNORE_INDEX


def real_rows(batch: Batch) -> Tensor:
    """A filler row is not one."""
    return scored(batch).any(1)


def real_source(batch: Batch) -> Tensor:
    return (batch["source"] >= 0) & real_rows(batch).unsqueeze(1)


def mean_state(states: Tensor, real: Tensor) -> Tensor:
    return (states.float() * real.unsqueeze(2)).sum(1) / real.sum(1, keepdim=True).clamp(min=1)


def passes(batch: Batch) -> Tensor:
    """The count of a term on the parameters. Each pass gives all of it, so it counts once a step."""
    return batch["labels"].new_ones(())


class Terms:
    """Some `terms`, which need the notes of `kinds`. By default each is a mean over the scored tokens."""

    terms: list[LossTerm]
    kinds: tuple[str, ...] = ()

    def counts(self, batch: Batch) -> list[Tensor]:
        return [scored(batch).sum()] * len(self.terms)

    def sums(self, outcome: Outcome) -> list[Tensor]:
        raise NotImplementedError
