"""The terms that a config asks for, with the weights by which they add up."""

from typing import Any

import torch
from torch import Tensor, nn

import mpu
from megalm.config import Config
from megalm.contracts import Batch
from megalm.losses import terms
from megalm.losses.base import Outcome, Run, Terms
from megalm.losses.consolidation import Consolidation
from megalm.losses.distillation import Distillation
from megalm.models import Decoder
from megalm.nn import Notes, Split


class Objective:
    """With no option on it is the cross entropy alone."""

    def __init__(self, config: Config, parent: Decoder | None = None) -> None:
        loss, model = config.loss, config.model
        self._config = config
        # Each share of the loss takes from all that the formula has before it.
        undistilled = 1 - loss.distill_weight * (parent is not None)
        main = undistilled * (1 - loss.entropy_weight)
        unclassified = main * (1 - loss.domain_weight * bool(loss.domains))
        self.consolidation = Consolidation(unclassified * loss.ewc) if loss.ewc else None
        wanted: list[Any] = [
            loss.unify_encoder and terms.Tokens(),
            terms.CrossEntropy(unclassified * loss.temperature, model.learned_temperature),
            self.consolidation,
            loss.domains and terms.Domain(main * loss.domain_weight, loss.reverse_domain_gradient),
            loss.softmax_layers and terms.LayerSoftmaxes(main * loss.temperature, loss.softmax_layers),
            loss.entropy_weight and terms.Entropy(undistilled * loss.entropy_weight, loss.softmax_layers),
            parent is not None and Distillation(loss.distill_weight, config, parent),
            (model.experts or model.adaptor_experts) and terms.Balance(loss.balance_weight),
            (model.head_gates or model.ffn_gates) and terms.OpenGates(loss.gate_weight),
            loss.contrastive and terms.Contrastive(),
            loss.unify_encoder and terms.Unification(),
        ]
        self._groups: list[Terms] = [group for group in wanted if group]
        self._kinds = [kind for group in self._groups for kind in group.kinds]
        self.terms = [term for group in self._groups for term in group.terms]

    def own_stretch(self, batch: Batch) -> Batch:
        """With just the labels that this rank of a context group scores."""
        return {**batch, "labels": Split(mpu.get_context_parallel_world_size()).of_context(batch["labels"])}

    def counts(self, batch: Batch) -> list[Tensor]:
        counts = [count for group in self._groups for count in group.counts(self.own_stretch(batch))]
        return [counts[0], *(0 * count for count in counts[1:-1]), counts[-1]] if "twin" in batch else counts

    def sums(self, run: Run, model: nn.Module, batch: Batch) -> Tensor:
        """Of a training batch."""
        notes = Notes(*self._kinds)

        def head(inner: Decoder, hidden: Tensor) -> Tensor:
            smoothing, temperature = self._config.train.label_smoothing, self._config.loss.temperature
            outcome = Outcome(inner, self.own_stretch(batch), hidden, notes, run, smoothing, temperature)
            sums = torch.stack([total for group in self._groups for total in group.sums(outcome)])
            if inner.domain_classifier is not None and not self._config.loss.domains:
                sums = sums + 0 * inner.domain_classifier.weight.sum()  # DDP waits for every gradient.
            # Zeros and not nothing, for the same reason.
            return torch.cat([0 * sums[:-1], sums[-1:]]) if "twin" in batch else sums

        return run(model, batch, head=head, notes=notes if self._kinds else None)
