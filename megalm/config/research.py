"""The keys of the model section that attach something to the plain transformer. docs/options.md has the formulas."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from megalm.config.values import Count, Positive, Rate, Section, Size, Text, listed

Numbers = Annotated[list[Size], BeforeValidator(listed)]
Activation = Literal["gelu_tanh", "gelu", "relu", "relu2", "silu", "tanh", "identity"]


class ResearchKeys(Section):
    experts: Count = 0
    """Replace each feed-forward layer with so many routed ones, of which a token takes two."""
    expert_hidden: Size = 128
    """The width inside an expert."""
    tying: Numbers = []
    """Which block each layer runs: `[1, 1, 2, 2]` is four layers from two blocks. It sets `layers`."""
    encoder_tying: Numbers = []
    """The same for the encoder."""
    layer_drop: Rate = 0.0
    """The chance that a layer has no effect on a step."""
    embedding_rank: Count = 0
    """Make the token table this narrow, with one projection to `hidden` and back."""
    causal_encoder: bool = False
    """Have the encoder look only back."""
    wait_k: Count = 0
    """Target position t, from 0, sees the first t + k source tokens, through a causal encoder. 0 is off."""
    mixed_wait_k: bool = False
    """Draw k for each step, from 1 to `wait_k`."""
    head_gates: bool = False
    """Learn a gate on each attention head."""
    ffn_gates: Count = 0
    """Learn gates on so many equal blocks of each feed-forward layer."""
    gate_temperature: Positive = 3.0
    """Higher makes the gates' draws sharper."""
    learned_temperature: bool = False
    """Divide the logits by a learned number."""
    domains: Count = 0
    """Classes of a domain classifier on the mean final state, which `loss.domains` trains."""


class TuningKeys(Section):
    train_only: Annotated[list[Text], BeforeValidator(listed)] = []
    """Freeze every tensor whose name holds none of these, such as `[lora_adapter, norm]`."""
    lora_rank: Count = 0
    """Add low-rank products to the four projections of every attention."""
    lora_scale: Positive = 1.0
    """Their factor, which others call alpha over the rank."""
    ia3: bool = False
    """Scale keys, values and feed-forward activations by learned vectors."""
    adaptors: Literal["final", "deep", "ffn"] | None = None
    """One before each stack's final norm, or after every sublayer, or after every feed-forward layer."""
    adaptor_hidden: Size = 512
    """The width inside an adaptor."""
    adaptor_activation: Activation = "gelu"
    """Its activation."""
    adaptor_dropout: Rate = 0.1
    """The dropout after that."""
    adaptor_scale: float = 1.0
    """The factor of its result."""
    adaptor_norm: bool = False
    """Norm its input."""
    adaptor_residual: bool = False
    """Add its input to its result."""
    adaptor_parallel: bool = False
    """Give it the sublayer's input, and add its result to the sublayer's."""
    adaptor_kronecker: Count = 0
    """Make each of its matrices a sum of so many Kronecker products (PHM)."""
    adaptor_experts: Count = 0
    """Make it so many routed experts."""
    adaptor_tying: Numbers = []
    """Which adaptors each layer of the decoder uses, as in `tying`."""
    encoder_adaptor_tying: Numbers = []
    """The same for the encoder."""
    prompts: Count = 0
    """Learned keys and values that every attention sees first."""
    prompt_hidden: Count = 4096
    """The width inside the network that makes them from their table. With 0 they are the table, normed."""
    prompt_activation: Activation = "gelu"
    """That network's activation."""
    prompt_dropout: Rate = 0.1
    """The dropout after that."""
    prompt_repeats: Size = 1
    """How often the network is applied."""
    prompt_norm: bool = False
    """Norm its input."""
    prompt_residual: bool = False
    """Add the normed table to its result."""
    prompt_init_std: Positive = 0.02
    """The spread of the prompts' initial weights."""
    prompt_from_vocabulary: bool = False
    """Start each table from random rows of the token table."""


# Each key that means nothing without another.
NEEDS = {
    "expert_hidden": "experts",
    "mixed_wait_k": "wait_k",
    "lora_scale": "lora_rank",
    **{key: "adaptors" for key in TuningKeys.model_fields if "adaptor_" in key},
    **{key: "prompts" for key in TuningKeys.model_fields if key.startswith("prompt_")},
}
# Those that only add tensors, so that fine-tuning may turn them on.
ADDITIONS = (
    *TuningKeys.model_fields,
    *("head_gates", "ffn_gates", "gate_temperature", "learned_temperature", "domains", "output_bias"),
)
