"""The load-balancing loss of an MoE that transformers runs."""

from torch import Tensor

from megalm.config import Config
from megalm.contracts import Batch, LossTerm
from megalm.families.wrapped import family_of_wrapped
from megalm.tasks.losses import Loss, ModelOutputs, real_rows


class WrappedBalance(Loss):
    """transformers' `aux_loss` of each sequence, averaged over the sequences, with the weight of the model's config."""

    aux_kinds = ("balance",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model = config.model
        weight = family_of_wrapped(model).balance_weight(model) if model.is_wrapped else 0.0
        self.key = "model.arch_options" if weight else ""
        self.terms = [LossTerm("balance", weight)]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [real_rows(batch).sum()]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        (by_sequence,) = outputs.aux["balance"].values()
        return [(by_sequence * real_rows(outputs.batch)).sum()]
