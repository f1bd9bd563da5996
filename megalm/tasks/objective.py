"""The loss terms that a config asks for, and the weights with which they add up."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from data_utils.sampling import IGNORE_INDEX
from megalm.config import Config
from megalm.config.registry import explaining_errors, find_part, registered
from megalm.contracts import Batch, LossTerm
from megalm.models import Decoder
from megalm.models.multi_token import shifted
from megalm.nn import AuxOutputs
from megalm.nn.masks import Documents
from megalm.nn.sequence_sharding import SequenceSharding
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.tasks.attention_logits import AttentionLogits
from megalm.tasks.expert_balance import ExpertLoads, RouterLosses
from megalm.tasks.loss_checks import check_term, refuse_parameters
from megalm.tasks.losses import Loss, ModelOutputs, has_label
from megalm.tasks.wrapped_balance import WrappedBalance


class CrossEntropy(Loss):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = [LossTerm("lm", config.loss.temperature)]
        if config.loss.z_loss:
            self.terms.append(LossTerm("z", config.loss.temperature * config.loss.z_loss))

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        loss, smoothing = self.config.loss, self.config.train.label_smoothing
        if not loss.z_loss:
            return [outputs.cross_entropy_sum]
        total, squares = outputs.model.embedding.loss_sum_with_z_loss(
            outputs.hidden, outputs.batch["labels"], smoothing, loss.temperature, loss.z_loss
        )
        return [total - loss.z_loss * squares, squares]  # The first carries the gradient of both.


class MultiTokenPrediction(Loss):
    """The cross entropy of all depths of multi-token prediction. Their targets stay within a document's attention."""

    keys = ("model.mtp_layers",)
    aux_kinds = ("mtp",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = [LossTerm("mtp", config.loss.mtp_weight)]

    def _labels(self, batch: Batch) -> list[Tensor]:
        labels, sharding = batch["row_labels"], SequenceSharding(mpu.get_context_parallel_world_size())
        history = Documents(batch["starts"], labels.shape[1]).history() if "starts" in batch else None
        history = batch.get("offsets", history)
        by_depth = []
        for depth in range(1, self.config.model.mtp_layers + 1):
            own = labels if history is None else labels.masked_fill(history < depth, IGNORE_INDEX)
            by_depth.append(sharding.context_shard(shifted(own, depth, IGNORE_INDEX)))
        return by_depth

    def counts(self, batch: Batch) -> list[Tensor]:
        return [(torch.stack(self._labels(batch)) != IGNORE_INDEX).sum()]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        hidden = torch.stack(list(outputs.aux["mtp"].values()))
        return [outputs.cross_entropy(hidden, torch.stack(self._labels(outputs.batch)))]


def active_losses(config: Config) -> list[Loss]:
    """The terms beside the cross entropy: megalm's own whose keys are set, and then those of `loss.terms`."""
    built_in = [part.factory(config) for part in registered("loss").values() if part.is_built_in]
    built_in += [
        kind(config)
        for kind in (MultiTokenPrediction, RouterLosses, ExpertLoads, AttentionLogits, WrappedBalance)
    ]
    losses = [loss for loss in built_in if loss.key]
    for name, options in config.loss.terms.items():
        factory = find_part("loss", name, "loss.terms").bind(options, f"loss.terms.{name}")
        with explaining_errors(factory, "cannot be built"), generators.preserved():
            generators.seed_host(mpu.make_key(config.run.seed, name) % 2**62)  # Every rank builds the same.
            loss = factory(config)
        if not (isinstance(loss, Loss) and getattr(loss, "terms", None)):
            raise UserError(f"The loss {name} must be a subclass of megalm.Loss that sets its `terms`.")
        loss.key = f"loss.terms.{name}"
        refuse_parameters(loss)
        losses.append(loss)
    return losses


class Objective:
    """The whole training loss. Its first term always counts the step's tokens."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.losses = [CrossEntropy(config), *active_losses(config)]
        for number, loss in enumerate(self.losses):
            for earlier in self.losses[:number] if loss.share else ():
                earlier.terms = [
                    replace(term, weight=term.weight * (1 - loss.share)) for term in earlier.terms
                ]
        self._unchecked = [loss for loss in self.losses if loss.key.startswith("loss.terms.")]
        # Where some steps have no cross entropy, a first term with no name or weight counts the tokens.
        self._only_counts = any(loss.exclusive_field for loss in self.losses)
        self.terms = [LossTerm("", 0)] if self._only_counts else []
        self.terms += [term for loss in self.losses for term in loss.terms]
        names = [term.name for term in self.terms if term.name]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"Two loss terms are called {repeated[0]}. Give yours another name.")

    def context_shard(self, batch: Batch) -> Batch:
        """The batch with only the labels that this context-parallel rank scores. "row_labels" has all of them."""
        sharding = SequenceSharding(mpu.get_context_parallel_world_size())
        return {**batch, "labels": sharding.context_shard(batch["labels"]), "row_labels": batch["labels"]}

    def counts(self, batch: Batch) -> list[Tensor]:
        batch = self.context_shard(batch)
        counts = self._joined(batch, [loss.counts(batch) for loss in self.losses])
        return [has_label(batch).sum(), *counts] if self._only_counts else counts

    def sums(self, run: Callable[..., Any], model: nn.Module, batch: Batch) -> Tensor:
        """Each term's sum over a training micro-batch. `run(model, batch, **options)` calls the model."""
        aux = AuxOutputs(*(kind for loss in self.losses for kind in (*loss.aux_kinds, *loss.statistic_kinds)))

        def head(inner: Decoder, hidden: Tensor) -> Tensor:
            outputs = ModelOutputs(inner, self.context_shard(batch), hidden, aux, run, self._config)
            while self._unchecked and has_label(outputs.batch).any():
                check_term(self._unchecked.pop(), outputs)
            sums = self._joined(batch, [loss.sums(outputs) for loss in self.losses])
            return torch.stack([torch.zeros_like(sums[0]), *sums] if self._only_counts else sums)

        sums = run(model, batch, head=head, aux=aux if aux.kinds else None)
        for loss in self.losses:
            loss.after_forward(aux, batch)
        return sums

    def _joined(self, batch: Batch, by_loss: Sequence[list[Tensor]]) -> list[Tensor]:
        """A term that a batch does not train is multiplied by 0, since each parameter still needs a gradient."""
        exclusive = [loss for loss in self.losses if loss.exclusive_field in batch]
        pairs = zip(self.losses, by_loss, strict=True)
        return [
            0 * value if exclusive and loss not in exclusive else value
            for loss, own in pairs
            for value in own
        ]
