"""Options at the model's output: a learned softmax temperature, and a domain classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import Config, ModelConfig
from megalm.contracts import Batch, LossTerm
from megalm.models import Converter, Decoder, not_padding
from megalm.nn.embedding import Embedding
from megalm.nn.initializers import ONES, ByRole, initialize_with
from megalm.tasks.losses import Loss, ModelOutputs, has_label, mean_state, once_per_step, real_rows


class AddTemperature(Converter):
    keys = ("model.learned_temperature",)

    def convert(self, model: Decoder) -> None:
        model.embedding = TemperedEmbedding(self.config)


class TemperedEmbedding(Embedding):
    """Its output head divides the logits by a learned temperature."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.temperature = nn.Parameter(torch.ones(1))
        initialize_with(self, temperature=ONES)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) / self.temperature

    def _scale_logits(
        self, hidden: Tensor, bias: Tensor | None, temperature: float
    ) -> tuple[Tensor, Tensor | None]:
        hidden, bias = super()._scale_logits(hidden, bias, temperature)
        # It is sharded, so each tensor rank gives the temperature a part of its gradient.
        if bias is not None:
            bias = bias / mpu.copy_to_model_parallel_region(self.temperature)
        return hidden / self.temperature, bias


def calibrated(outputs: ModelOutputs, value: Tensor) -> Tensor:
    """Multiply a loss by the learned temperature, if the model has one."""
    embedding = outputs.model.embedding
    return value * embedding.temperature[0].float() if isinstance(embedding, TemperedEmbedding) else value


class CalibratedCrossEntropy(Loss):
    """Takes over the cross entropy's whole weight. The plain cross entropy and the temperature are only logged."""

    keys = AddTemperature.keys
    share = 1.0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = [LossTerm("calibrated"), LossTerm("temperature", 0)]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [has_label(batch).sum(), once_per_step(batch)]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        total = outputs.cross_entropy_sum
        return [calibrated(outputs, total), calibrated(outputs, torch.ones_like(total))]


class AddDomainClassifier(Converter):
    keys = ("model.domains",)

    def convert(self, model: Decoder) -> None:
        classifier = nn.Linear(self.config.hidden, self.config.domains, bias=False)
        model.domain_classifier = initialize_with(classifier, weight=ByRole("input"))


class DomainLoss(Loss):
    """Trains the domain classifier. Without `loss.domains`, it only gives the classifier a gradient of zero."""

    keys = ("loss.domains", "model.domains")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = [LossTerm("", 0)]
        if config.loss.domains:
            self.share = config.loss.domain_weight
            self.terms = [LossTerm("domain", self.share)]
            self.unsupported = {"parallel.context": "it takes the mean over a whole sequence"}

    def check(self, tokenizer: object) -> list[str]:
        if self.config.loss.domains:
            return []
        return ["The model's domain classifier learns nothing without loss.domains."]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [real_rows(batch).sum()]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        batch, classifier = outputs.batch, outputs.model.get_submodule("domain_classifier")
        if not self.config.loss.domains:
            return [0 * classifier.get_parameter("weight").sum().float()]
        mean = mean_state(outputs.hidden, not_padding(batch["labels"]))
        if self.config.loss.reverse_domain_gradient:
            mean = 2 * mean.detach() - mean
        logits = classifier(mean.to(outputs.hidden.dtype)).float()
        smoothing = self.config.train.label_smoothing
        losses = F.cross_entropy(logits, batch["domains"], reduction="none", label_smoothing=smoothing)
        return [(losses * real_rows(batch)).sum()]
