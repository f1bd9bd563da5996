"""The base class of loss terms, and what they are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from data_utils.sampling import IGNORE_INDEX
from data_utils.tokenization import Tokenizer
from megalm.config import Config
from megalm.contracts import Batch, Extension, LossTerm, Shard
from megalm.models import Decoder
from megalm.nn import AuxOutputs
from megalm.nn.embedding import Embedding

_CHUNK_LOGITS = 2**23


@dataclass(frozen=True)
class ModelOutputs:
    """One forward pass of a training micro-batch, as a loss term sees it."""

    model: Decoder
    """The model. Its parameters outside the blocks are gathered here, even under FSDP."""
    batch: Batch
    """The micro-batch. Its "labels" [batch, seq] are -100 where there is no target."""
    hidden: Tensor
    """The final hidden states [batch, seq, hidden], after the final norm."""
    aux: AuxOutputs
    """What the layers have reported, of the kinds that the loss terms ask for."""
    run: Callable[..., Any]  # `run(model, batch, **options)` calls a model on a batch, as the task does.
    config: Config
    """The run's config."""

    def cross_entropy(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        """The summed cross entropy of `hidden` through the output head, by default against the batch's labels."""
        labels = self.batch["labels"] if labels is None else labels
        smoothing, temperature = self.config.train.label_smoothing, self.config.loss.temperature
        return self.model.embedding.loss_sum(hidden, labels, smoothing, temperature)

    @cached_property
    def cross_entropy_sum(self) -> Tensor:
        """The model's own summed cross entropy."""
        return self.cross_entropy(self.hidden)

    def layer_output(self, layer: int, stack: str = "decoder") -> Tensor:
        """The hidden states after that layer, counted from 1. It needs "states" among the term's `aux_kinds`."""
        return self.aux["states"][stack, layer, "output"]

    def sum_over_logits(self, function: Callable[..., Tensor], hidden: Tensor, *others: Tensor) -> Tensor:
        """Sum `function(logits, *others)`, which maps [tokens, vocab] to [tokens], over the tokens that have labels.

        The logits are computed a chunk at a time, and again in the backward pass, so that they never all exist.
        """
        embedding = self.model.embedding

        def chunk_sum(hidden: Tensor, counted: Tensor, *others: Tensor) -> Tensor:
            return (function(Embedding.logits(embedding, hidden).float(), *others) * counted).sum()

        rows = max(1, _CHUNK_LOGITS // embedding.vocab_size)
        chunks = (x.flatten(0, 1).split(rows) for x in (hidden, has_label(self.batch), *others))
        return torch.stack([mpu.checkpoint(chunk_sum, *chunk) for chunk in zip(*chunks, strict=True)]).sum()


class Loss(Extension):
    """One or more terms that are added to the training loss. Set `terms`, and implement `sums`.

    Each term is summed over the global batch and then divided by its count, so that no layout changes it.
    """

    terms: Sequence[LossTerm]
    """The name and weight of each term, in the order of `sums`."""

    aux_kinds: tuple[str, ...] = ()
    """The kinds of aux outputs that `sums` reads. "states" are each layer's hidden states."""

    statistic_kinds: tuple[str, ...] = ()  # The aux outputs that only `after_forward` reads.
    share = 0.0  # The terms before these are multiplied by 1 - share.
    exclusive_field: str | None = None  # A batch that has this field trains no other term.

    def __init__(self, config: Config) -> None:
        self.config = config

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        """Each term's sum over this micro-batch, as a scalar. Do not take a mean."""
        if self.terms:
            raise NotImplementedError
        return []

    def counts(self, batch: Batch) -> list[Tensor]:
        """How many things each term sums over in this micro-batch. By default, the tokens that have labels."""
        return [has_label(batch).sum()] * len(self.terms)

    # A job calls the following in this order. They serve terms that need more than a forward pass.

    def check(self, tokenizer: Tokenizer) -> list[str]:
        """Raise UserError for what cannot work, before any model is built. Returns notices for the user."""
        return []

    def prepare_model(self, model: Decoder) -> None:
        """Add hooks to the model while it is still on the meta device."""

    def before_loading(self, job: Any) -> None:
        """Allocate the tensors of `shards`, once the backend exists."""

    def after_loading(self, job: Any) -> None:
        """Finish setting up, once the weights have their values."""

    def before_step(self, batches: list[Batch]) -> None:
        """Every rank calls it with its micro-batches."""

    def after_forward(self, aux: AuxOutputs, batch: Batch) -> None:
        """Gather statistics from what this rank's layers have reported. A recomputation does not call it again."""

    def after_update(self) -> None:
        """Every rank calls it after a step that was applied."""

    def metrics(self) -> dict[str, float]:
        """Further values for a row of the log."""
        return {}

    def shards(self) -> list[Shard]:
        """The tensors that checkpoints keep for this term."""
        return []


def has_label(batch: Batch) -> Tensor:
    return batch["labels"] != IGNORE_INDEX


def real_rows(batch: Batch) -> Tensor:
    """True for each row except a filler, which only keeps its rank in step with the others."""
    return (batch.get("row_labels", batch["labels"]) != IGNORE_INDEX).any(1)


def layer_name(stack: str, layer: int) -> str:
    """How the metrics name a layer."""
    return f"encoder_layer_{layer}" if stack == "encoder" else f"layer_{layer}"


def reduce_over_job(values: Tensor, operation: Any) -> Tensor:
    """All-reduce `values` in place over all ranks."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(values, operation)
    return values


def once_per_step(batch: Batch) -> Tensor:
    """The count for a term on the parameters. Each micro-batch gives its whole value, so the mean counts it once."""
    return batch["labels"].new_ones(())


def mean_state(states: Tensor, counted: Tensor) -> Tensor:
    """Each row's mean of `states` [batch, seq, hidden] over the positions that are `counted`."""
    return (states.float() * counted.unsqueeze(2)).sum(1) / counted.sum(1, keepdim=True).clamp(min=1)


def derived_keys(keys: Tensor, name: str) -> Tensor:
    """Other RNG keys, for a second pass whose dropout must differ from the first's."""
    return mpu.fold_keys(keys, mpu.make_key(name) % 2**30)
