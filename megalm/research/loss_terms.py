"""The small loss terms: softmaxes on inner layers, an entropy bonus, and two terms for translation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from data_utils.sampling import IGNORE_INDEX
from megalm.config import Config
from megalm.contracts import Batch, LossTerm
from megalm.research.heads import calibrated
from megalm.tasks.losses import Loss, ModelOutputs, derived_keys, mean_state, real_rows


class LayerSoftmaxes(Loss):
    """The cross entropy of inner layers' outputs, through the model's output head."""

    keys = ("loss.softmax_layers",)
    aux_kinds = ("states",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = [LossTerm("layer_softmax", config.loss.temperature)]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        losses = [
            outputs.cross_entropy(outputs.layer_output(layer)) for layer in self.config.loss.softmax_layers
        ]
        return [calibrated(outputs, torch.stack(losses).sum())]


class Entropy(Loss):
    """Rewards the entropy of the predictions, those of `loss.softmax_layers` included."""

    keys = ("loss.entropy_weight",)
    unsupported = {"train.cuda_graphs": "it recomputes the logits"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.share = config.loss.entropy_weight
        self.terms = [LossTerm("entropy", -self.share)]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        def entropy(logits: Tensor) -> Tensor:
            log_p = logits.log_softmax(1)
            return -(log_p.exp() * log_p).mean(1)

        states = [outputs.hidden, *map(outputs.layer_output, self.config.loss.softmax_layers)]
        return [torch.stack([outputs.sum_over_logits(entropy, hidden) for hidden in states]).sum()]


def _second_pass(stack: str) -> dict[str, str]:
    settings = ("parallel.context", "parallel.pipeline", "parallel.zero=3", "deepspeed.recompute")
    return dict.fromkeys(settings, f"it runs the {stack} a second time")


class Contrastive(Loss):
    """Subtracts the loss of a second decoder pass, on the targets of other rows."""

    keys = ("loss.contrastive",)
    aux_kinds = ("encoded",)
    unsupported = _second_pass("decoder")
    terms = (LossTerm("contrastive", -1),)

    def counts(self, batch: Batch) -> list[Tensor]:
        return [(batch["other_labels"] != IGNORE_INDEX).sum()]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        batch = outputs.batch
        other = {**batch, "tokens": batch["other_tokens"], "labels": batch["other_labels"]}
        other["keys"] = derived_keys(batch["keys"], "contrastive")
        encoded = outputs.aux["encoded"]["states"]
        hidden = outputs.run(outputs.model.forward, other, encoded=encoded, head=lambda _, hidden: hidden)
        return [outputs.cross_entropy(hidden, batch["other_labels"])]


class Unification(Loss):
    """Draws the encodings of a source and its target together. The batch has that target as a "twin" source."""

    keys = ("loss.unify_encoder",)
    aux_kinds = ("encoded",)
    unsupported = _second_pass("encoder")
    terms = (LossTerm("unification"),)
    exclusive_field = "twin"

    def counts(self, batch: Batch) -> list[Tensor]:
        return [real_rows(batch).sum() * ("twin" in batch)]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        batch = outputs.batch
        if "twin" not in batch:
            return [outputs.hidden.new_zeros((), dtype=torch.float32)]
        twin_batch = {
            **batch,
            "source": batch["twin"],
            "tokens": None,
            "keys": derived_keys(batch["keys"], "twin"),
        }
        source_mean = mean_state(outputs.aux["encoded"]["states"], batch["source"] >= 0)
        twin_mean = mean_state(outputs.run(outputs.model.forward, twin_batch), batch["twin"] >= 0)
        return [-(F.cosine_similarity(source_mean, twin_mean) * real_rows(batch)).sum()]
