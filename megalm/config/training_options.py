"""The sections for further loss terms, and for starting from a model of another shape."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from megalm.config.data import Paths
from megalm.config.values import Amount, Count, Positive, Rate, Section, Share, Size, Text, listed

_Listed = BeforeValidator(listed)
_DISTILLATION = ("distill_weight", "distill", "distill_temperature", "distill_layers")
_NEEDS = {
    **dict.fromkeys(
        (*_DISTILLATION, *(f"parent{rate}_dropout" for rate in ("", "_attention", "_activation"))), "parent"
    ),
    "parent_shape": "parent",
    **dict.fromkeys(("domain_weight", "reverse_domain_gradient"), "domains"),
    **dict.fromkeys(("ewc_batches", "ewc_data"), "ewc"),
    "ewc": "ewc_data",
}


class LossConfig(Section):
    """Terms beside the cross entropy. [options.md](options.md#loss-terms) says how they add up."""

    temperature: Positive = 1.0
    """Divides the logits in training, and multiplies the cross entropy."""
    ewc: Amount = 0.0
    """The weight of elastic weight consolidation, which holds weights near their start."""
    ewc_data: dict[Text, Paths] = {}
    """What must not be forgotten: by language as in `data.mono`, or for a decoder by any name."""
    ewc_batches: Size = 200
    """Batches of that, whose gradients say how much each weight matters."""
    domains: dict[Text, Text] = {}
    """The domain of each training corpus, by its name in the log, for the classifier of `model.domains`."""
    domain_weight: Share = 0.1
    """That classifier's share of the loss."""
    reverse_domain_gradient: bool = False
    """Have the model below the classifier hide the domain."""
    softmax_layers: Annotated[list[Count], _Listed] = []
    """Decoder layers whose outputs go through the head too. 0 is the embedding."""
    entropy_weight: Share = 0.0
    """The share of the loss that rewards entropy."""
    parent: Text | None = None
    """A model to distil, with the same tokenizer."""
    parent_shape: dict[
        Literal[
            "layers", "heads", "hidden", "ffn_hidden", "encoder_layers", "encoder_heads", "encoder_ffn_hidden"
        ],
        Size,
    ] = {}
    """Sizes that it must have. A single file of weights does not tell its `heads`."""
    parent_dropout: Rate = 0.1
    """The parent runs with dropout."""
    parent_attention_dropout: Rate | None = None
    """By default `parent_dropout`."""
    parent_activation_dropout: Rate | None = None
    """By default as in `model`."""
    distill: Annotated[list[Literal["cross_entropy", "hidden", "attention"]], _Listed] = ["cross_entropy"]
    """What the model copies of its parent. The loss is their mean."""
    distill_weight: Share = 0.7
    """Its share of the loss."""
    distill_temperature: Positive = 1.0
    """Softens both distributions."""
    distill_layers: list[tuple[Size, Size]] = []
    """Pairs of the parent's layer and the model's, from 1. By default equal numbers."""
    balance_weight: Amount = 0.01
    """The weight of the experts' balance loss."""
    gate_weight: Amount = 0.5
    """The weight of the penalty on open gates."""
    contrastive: bool = False
    """Subtract the loss of targets that belong to other sources."""
    unify_encoder: bool = False
    """On parallel steps, only draw the encodings of the two sides together."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.changed(*_NEEDS):
            if not getattr(self, _NEEDS[key]):
                raise ValueError(f"loss.{key} means nothing without loss.{_NEEDS[key]}")
        if not self.distill or len(set(self.distill)) < len(self.distill):
            raise ValueError("loss.distill must name at least one style, and each once")
        if self.distill_layers and self.distill == ["cross_entropy"]:
            raise ValueError("loss.distill_layers means nothing unless loss.distill has hidden or attention")
        if self.changed("distill_temperature") and "cross_entropy" not in self.distill:
            raise ValueError("loss.distill_temperature means nothing unless loss.distill has cross_entropy")
        return self


class LoadingConfig(Section):
    """Taking only some of `model.init_from`. With any of these, its shape may differ, and the rest starts fresh."""

    partial: bool = False
    """Take the tensors that fit, and report the others."""
    layers: dict[Size, Size] = {}
    """`{1: 2, 2: 4}` fills the decoder's layers 1 and 2 from the saved 2 and 4, and no others. Tied ones count once."""
    encoder_layers: dict[Size, Size] = {}
    """The same for the encoder."""
    fresh: Annotated[list[Literal["encoder", "decoder", "embeddings"]], _Listed] = []
    """Parts that are not taken."""
    new_tokenizer: bool = False
    """Use `data.tokenizer`, and copy the rows of the tokens that both tokenizers spell alike."""
    old_tokenizer: Text | None = None
    """For that, the model's tokenizer, if it comes with none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.old_tokenizer and not self.new_tokenizer:
            raise ValueError("loading.old_tokenizer means nothing without loading.new_tokenizer")
        return self
