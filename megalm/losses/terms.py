"""The small terms."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import mpu
from data_utils.sampling import IGNORE_INDEX
from megalm.contracts import Batch, LossTerm
from megalm.losses.base import Outcome, Terms, mean_state, passes, real_rows, scored
from megalm.models import up_to_the_last


class Tokens(Terms):
    """A first term that only counts, for a run in which some steps have no cross entropy."""

    def __init__(self) -> None:
        self.terms = [LossTerm("", 0)]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        return [outcome.hidden.new_zeros((), dtype=torch.float32)]


class CrossEntropy(Terms):
    """The first term stays the plain mean, so a `calibrated` one takes over its weight."""

    def __init__(self, weight: float, calibrated: bool) -> None:
        learned = [LossTerm("calibrated", weight), LossTerm("temperature", 0)] * calibrated
        self.terms = [LossTerm("lm", 0 if calibrated else weight), *learned]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [scored(batch).sum(), scored(batch).sum(), passes(batch)][: len(self.terms)]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        total = outcome.cross_entropy(outcome.hidden)
        return [total, outcome.calibrated(total), outcome.calibrated(torch.ones_like(total))][
            : len(self.terms)
        ]


class LayerSoftmaxes(Terms):
    kinds = ("states",)

    def __init__(self, weight: float, layers: Sequence[int]) -> None:
        self.terms, self._layers = [LossTerm("layer_softmax", weight)], layers

    def sums(self, outcome: Outcome) -> list[Tensor]:
        losses = [outcome.cross_entropy(outcome.state(layer)) for layer in self._layers]
        return [outcome.calibrated(torch.stack(losses).sum())]


class Entropy(Terms):
    def __init__(self, weight: float, layers: Sequence[int]) -> None:
        self.terms, self._layers = [LossTerm("entropy", -weight)], layers
        self.kinds = ("states",) * bool(layers)

    def sums(self, outcome: Outcome) -> list[Tensor]:
        def entropy(logits: Tensor) -> Tensor:
            log_p = logits.log_softmax(1)
            return -(log_p.exp() * log_p).mean(1)

        states = [outcome.hidden, *map(outcome.state, self._layers)]
        return [torch.stack([outcome.over_logits(entropy, own) for own in states]).sum()]


class _RowTerms(Terms):
    def counts(self, batch: Batch) -> list[Tensor]:
        return [real_rows(batch).sum()]


class Domain(_RowTerms):
    def __init__(self, weight: float, reverse: bool) -> None:
        self.terms, self._reverse = [LossTerm("domain", weight)], reverse

    def sums(self, outcome: Outcome) -> list[Tensor]:
        batch, classifier = outcome.batch, outcome.model.domain_classifier
        assert classifier is not None
        mean = mean_state(outcome.hidden, up_to_the_last(scored(batch)))
        mean = 2 * mean.detach() - mean if self._reverse else mean
        logits = classifier(mean.to(outcome.hidden.dtype)).float()
        losses = F.cross_entropy(
            logits, batch["domains"], reduction="none", label_smoothing=outcome.label_smoothing
        )
        return [(losses * real_rows(batch)).sum()]


class Balance(_RowTerms):
    kinds = ("balance",)

    def __init__(self, weight: float) -> None:
        self.terms = [LossTerm("balance", weight)]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        return [(torch.stack(list(outcome.notes.kinds["balance"].values())) * real_rows(outcome.batch)).sum()]


class OpenGates(Terms):
    kinds = ("gates",)

    def __init__(self, weight: float) -> None:
        self.terms = [LossTerm("gates", weight)]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [passes(batch)]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        return [torch.stack(list(outcome.notes.kinds["gates"].values())).sum()]


class Contrastive(Terms):
    """A second pass of the decoder, on the targets of other rows."""

    kinds = ("encoded",)

    def __init__(self) -> None:
        self.terms = [LossTerm("contrastive", -1)]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [(batch["other_labels"] != IGNORE_INDEX).sum()]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        batch = outcome.batch
        other = {**batch, "tokens": batch["other_tokens"], "labels": batch["other_labels"]}
        other["keys"] = mpu.fold_keys(batch["keys"], mpu.make_key("contrastive") % 2**30)
        encoded = outcome.notes.kinds["encoded"]["states"]
        hidden = outcome.run(outcome.model.forward, other, encoded=encoded, head=lambda _, hidden: hidden)
        return [outcome.cross_entropy(hidden, "other_labels")]


class Unification(Terms):
    """On the batches that have the target as a `twin` source. They train nothing else."""

    kinds = ("encoded",)

    def __init__(self) -> None:
        self.terms = [LossTerm("unification")]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [real_rows(batch).sum() * ("twin" in batch)]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        batch = outcome.batch
        if "twin" not in batch:
            return [outcome.hidden.new_zeros((), dtype=torch.float32)]
        keys = mpu.fold_keys(batch["keys"], mpu.make_key("twin") % 2**30)
        twin = outcome.run(
            outcome.model.forward, {**batch, "source": batch["twin"], "tokens": None, "keys": keys}
        )
        own = outcome.notes.kinds["encoded"]["states"]
        means = mean_state(own, batch["source"] >= 0), mean_state(twin, batch["twin"] >= 0)
        return [-(F.cosine_similarity(*means) * real_rows(batch)).sum()]
