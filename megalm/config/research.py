"""The model section's keys for research options, and their checks. docs/options.md has the formulas.

The options themselves are in `megalm.research`. Their keys are here so that a config is checked without torch.
"""

from collections.abc import Iterator
from typing import Any, Literal

from megalm.config.values import Count, ListOf, Positive, Rate, Section, Size, Text

Numbers = ListOf[Size]
Activation = Literal["gelu_tanh", "gelu", "relu", "relu2", "silu", "tanh", "identity"]


class ResearchKeys(Section):
    tying: Numbers = []
    """Share weights between layers: `[1, 1, 2, 2]` makes four layers from two blocks. It overrides `layers`."""
    encoder_tying: Numbers = []
    """Share weights between the encoder's layers, as `tying` does for the decoder's."""
    layer_drop: Rate = 0.0
    """The probability that a layer is skipped in a training step (LayerDrop)."""
    embedding_rank: Count = 0
    """Factorize the token embedding: its vectors have this size, and one matrix projects them to `hidden`."""
    causal_encoder: bool = False
    """Give the encoder a causal mask."""
    wait_k: Count = 0
    """Train for simultaneous translation: target position t, counted from 0, sees only the first t + k source tokens.
    The encoder becomes causal. 0 turns it off."""
    mixed_wait_k: bool = False
    """Draw a new k for each step, from 1 to `wait_k`."""
    head_gates: bool = False
    """Learn a hard-concrete gate for each attention head, so that training can prune heads."""
    ffn_gates: Count = 0
    """Cut each MLP's inner features into this many equal blocks, and learn a gate for each block."""
    gate_temperature: Positive = 3.0
    """The inverse temperature of the gates. A higher value draws them closer to 0 or 1."""
    learned_temperature: bool = False
    """Divide the logits by a learned softmax temperature."""
    domains: Count = 0
    """Add a classifier with this many domains on the mean of the final hidden states. `loss.domains` trains it."""


class TuningKeys(Section):
    train_only: ListOf[Text] = []
    """Train only the tensors whose names contain one of these, such as `[lora_adapter, norm]`, and freeze the rest."""
    lora_rank: Count = 0
    """Add LoRA of this rank to the query, key, value and output projections of every attention."""
    lora_scale: Positive = 1.0
    """The factor of LoRA's update, which PEFT writes as `lora_alpha / r`."""
    ia3: bool = False
    """Add IA3, which scales the keys, the values and the MLP's activations by learned vectors."""
    adaptors: Literal["final", "deep", "ffn"] | None = None
    """Add bottleneck adaptors. `final` puts one before each stack's final norm, `deep` one after every sublayer, and
    `ffn` one after every MLP."""
    adaptor_hidden: Size = 512
    """The size of an adaptor's bottleneck."""
    adaptor_activation: Activation = "gelu"
    """The activation function inside an adaptor."""
    adaptor_dropout: Rate = 0.1
    """The dropout probability after an adaptor's activation."""
    adaptor_scale: float = 1.0
    """The factor by which an adaptor's output is multiplied."""
    adaptor_norm: bool = False
    """Apply a LayerNorm to an adaptor's input."""
    adaptor_residual: bool = False
    """Add an adaptor's input to its output."""
    adaptor_parallel: bool = False
    """Run each adaptor beside its sublayer: it reads the sublayer's input, and the two outputs are added."""
    adaptor_kronecker: Count = 0
    """Make each matrix of an adaptor a sum of this many Kronecker products (PHM)."""
    adaptor_experts: Count = 0
    """Make each adaptor a mixture of this many experts."""
    adaptor_tying: Numbers = []
    """Share adaptors between the decoder's layers. It lists the adaptor that each layer uses, as `tying` does."""
    encoder_adaptor_tying: Numbers = []
    """Share adaptors between the encoder's layers."""
    prompts: Count = 0
    """Prefix tuning: every attention gets this many learned keys and values, which all queries see."""
    prompt_hidden: Count = 4096
    """The inner size of the MLP that computes the prefix from a learned table. With 0, the normalized table is the
    prefix."""
    prompt_activation: Activation = "gelu"
    """The activation function of the prefix's MLP."""
    prompt_dropout: Rate = 0.1
    """The dropout probability inside the prefix's MLP."""
    prompt_repeats: Size = 1
    """How many times in a row the prefix's MLP is applied."""
    prompt_norm: bool = False
    """Apply a LayerNorm to the input of the prefix's MLP."""
    prompt_residual: bool = False
    """Add the normalized table to the output of the prefix's MLP."""
    prompt_init_std: Positive = 0.02
    """The std of the prefix's initial weights."""
    prompt_from_vocabulary: bool = False
    """Initialize each prefix table with the embeddings of random tokens."""


# Each key that means nothing without another.
NEEDS = {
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
# Those that draw random numbers in training.
DRAWING_KEYS = (
    "layer_drop",
    "mixed_wait_k",
    "capacity_factor",
    "head_gates",
    "ffn_gates",
    "adaptors",
    "prompts",
)


def research_problems(stack: Any, prefix: str) -> Iterator[str]:
    """The contradictions among these keys in the `ModelConfig` of one stack, whose own keys begin with `prefix`."""
    if 1 in (stack.experts, stack.adaptor_experts):
        yield "model.experts and model.adaptor_experts must each be 0, or at least 2"
    for width in (stack.expert_hidden if sparse else stack.ffn_size for sparse in stack.has_experts):
        if width % (stack.ffn_gates or 1):
            yield f"model.ffn_gates ({stack.ffn_gates}) must divide the feed-forward width ({width})"
    if stack.changed("gate_temperature") and not (stack.head_gates or stack.ffn_gates):
        yield "model.gate_temperature means nothing without gates"
    if (stack.adaptor_parallel or stack.adaptor_tying) and stack.adaptors not in ("deep", "ffn"):
        yield "Parallel or tied adaptors stand beside the sublayers, so model.adaptors must be deep or ffn"
    if len(stack.adaptor_tying) not in (0, stack.layers):
        yield f"model.{prefix}adaptor_tying needs a number for each of the {stack.layers} layers"
    if (products := stack.adaptor_kronecker) and (stack.hidden % products or stack.adaptor_hidden % products):
        yield f"model.adaptor_kronecker ({products}) must divide model.hidden and model.adaptor_hidden"
    network_keys = (f"prompt_{key}" for key in ("activation", "dropout", "repeats", "norm", "residual"))
    if not stack.prompt_hidden and stack.changed(*network_keys):
        yield "With model.prompt_hidden=0 the prompts have no network to set"
    key_width = stack.kv_head_count * stack.head_width
    if stack.prompt_from_vocabulary and (stack.embedding_rank or stack.hidden) != key_width:
        yield "model.prompt_from_vocabulary needs a token table as wide as the keys of an attention"
    if stack.prompts and stack.positions.startswith("relative"):
        yield "Prompts take no positions, so relative positions cannot score them"
