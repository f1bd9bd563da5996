"""The sections for further loss terms, and for starting from a model of another shape."""

from typing import Literal, Self

from pydantic import model_validator

from megalm.config.data import Paths
from megalm.config.values import Amount, Count, ListOf, NamedParts, Positive, Rate, Section, Share, Size, Text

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

    terms: NamedParts = {}
    """[Registered](extending.md) loss terms by name, each with its options, such as `{my_term: {weight: 0.1}}`."""
    temperature: Positive = 1.0
    """The softmax temperature in training. It divides the logits, and multiplies the cross entropy."""
    ewc: Amount = 0.0
    """The weight of elastic weight consolidation (EWC), which keeps important weights near their initial values."""
    ewc_data: dict[Text, Paths] = {}
    """The data that EWC protects from being forgotten. For an encoder-decoder it is keyed by language, as `data.mono`
    is, and for a decoder by any names."""
    ewc_batches: Size = 200
    """The number of batches of `ewc_data` from which the Fisher information is estimated."""
    domains: dict[Text, Text] = {}
    """The domain label of each training corpus, keyed by the corpus's name in the log. It trains the classifier that
    `model.domains` adds."""
    domain_weight: Share = 0.1
    """The domain classifier's share of the loss."""
    reverse_domain_gradient: bool = False
    """Reverse the gradient below the domain classifier, so that the model learns to hide the domain."""
    softmax_layers: ListOf[Count] = []
    """The decoder layers whose outputs also go through the output head, each for a loss. 0 is the embedding."""
    entropy_weight: Share = 0.0
    """The share of the loss that rewards a high entropy of the predictions."""
    parent: Text | None = None
    """The teacher model for distillation. It must have the same tokenizer."""
    parent_shape: dict[
        Literal[
            "layers", "heads", "hidden", "ffn_hidden", "encoder_layers", "encoder_heads", "encoder_ffn_hidden"
        ],
        Size,
    ] = {}
    """The sizes that the teacher must have. A teacher that is a single file of weights needs its `heads` here."""
    parent_dropout: Rate = 0.1
    """The teacher's dropout probability. The teacher runs in training mode."""
    parent_attention_dropout: Rate | None = None
    """The teacher's attention dropout. By default it is `parent_dropout`."""
    parent_activation_dropout: Rate | None = None
    """The teacher's dropout inside the MLP. Its default follows the same rule as `model.activation_dropout`."""
    distill: ListOf[Literal["cross_entropy", "hidden", "attention"]] = ["cross_entropy"]
    """What the student learns from the teacher: its output distribution, its hidden states or its attention. The
    distillation loss is the mean of those that are listed."""
    distill_weight: Share = 0.7
    """Distillation's share of the loss."""
    distill_temperature: Positive = 1.0
    """The softmax temperature of both the teacher and the student in distillation."""
    distill_layers: list[tuple[Size, Size]] = []
    """The pairs of a teacher's layer and a student's that are compared, counted from 1. By default each layer is
    paired with the one of the same number."""
    z_loss: Amount = 0.0
    """The weight of PaLM's z-loss, which is the squared log-sum-exp of the logits. 1e-4 is usual."""
    balance: Literal["global", "sequence", "none"] | None = None
    """The MoE's [load-balancing loss](experts.md#balancing). `global` uses the experts' loads in the whole batch of the
    last step, and `sequence` those in each sequence. By default it is `global`, or `none` with `model.balance_bias`."""
    balance_weight: Amount = 0.01
    """The weight of the MoE's load-balancing loss."""
    balance_bias_rate: Amount = 0.001
    """How far each step moves an expert's `model.balance_bias`. With 0, the biases stay as they are."""
    router_z_loss: Amount = 0.0
    """The weight of the routers' z-loss, which is the squared log-sum-exp of their logits."""
    mtp_weight: Amount = 0.3
    """The weight of the multi-token prediction loss, which is the mean over the `model.mtp_layers`."""
    gate_weight: Amount = 0.5
    """The weight of the L0 penalty on open gates."""
    contrastive: bool = False
    """Also maximize the loss of each source with another row's target."""
    unify_encoder: bool = False
    """On batches of parallel data, train only the encoder to give the source and the target similar states."""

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
    """Loading only part of `model.init_from`, whose shape may then differ. The rest is initialized as usual."""

    partial: bool = False
    """Load the tensors whose names and shapes match, and report the others."""
    layers: dict[Size, Size] = {}
    """Map the decoder's layers to saved ones: `{1: 2, 2: 4}` loads layers 1 and 2 from the saved layers 2 and 4, and
    loads no others. Tied layers count once."""
    encoder_layers: dict[Size, Size] = {}
    """Map the encoder's layers to saved ones, as `layers` does."""
    fresh: ListOf[Literal["encoder", "decoder", "embeddings"]] = []
    """The parts of the model that are not loaded."""
    new_tokenizer: bool = False
    """Switch to `data.tokenizer`, and keep the embeddings of the tokens that both tokenizers have."""
    old_tokenizer: Text | None = None
    """With `new_tokenizer`, the saved model's tokenizer, if the model comes without one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.old_tokenizer and not self.new_tokenizer:
            raise ValueError("loading.old_tokenizer means nothing without loading.new_tokenizer")
        return self
