"""The model section's keys for the variants of attention, and their checks. docs/models.md describes them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from megalm.config.values import Positive, Section, Size

if TYPE_CHECKING:
    from megalm.config.model import ModelConfig


class AttentionKeys(Section):
    attention_softcap: Positive | None = None
    """Replace each self-attention score x by cap x tanh(x / cap), as Gemma 2 does."""
    attention_sinks: bool = False
    """Give each head a learned logit that takes part in its softmax and has no value, as gpt-oss does."""
    attention_gate: bool = False
    """Multiply the heads' outputs by a sigmoid gate that is computed from the layer's input, as Qwen3-Next does."""
    kv_lora_rank: Size | None = None
    """Use multi-head latent attention (MLA), whose keys and values are computed from a latent vector of this size."""
    q_lora_rank: Size | None = None
    """With MLA, compute the queries from a latent vector of this size too."""
    rope_head_size: Size | None = None
    """With MLA, how many of the `head_size` features of each query and key get RoPE. By default it is a third."""
    value_head_size: Size | None = None
    """With MLA, the size of each head's values. By default it is `head_size` minus `rope_head_size`."""
    linear_attention: bool = False
    """Use linear attention (Gated DeltaNet) in all layers except those that `full_attention_every` and
    `full_attention_layers` name."""
    linear_key_heads: Size | None = None
    """The number of query and key heads in linear attention. By default it is `heads`."""
    linear_value_heads: Size | None = None
    """The number of value heads in linear attention. By default it is `linear_key_heads`."""
    linear_key_size: Size | None = None
    """The size of each query and key head in linear attention. By default it is `head_size`."""
    linear_value_size: Size | None = None
    """The size of each value head in linear attention. By default it is `linear_key_size`."""
    linear_conv_size: Size = 4
    """The number of tokens that linear attention's short convolution covers."""


class LinearSizes(NamedTuple):
    """The values of the keys linear_key_heads to linear_value_size, with their defaults filled in."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


_LINEAR_KEYS = (*(f"linear_{name}" for name in LinearSizes._fields), "linear_conv_size")
# Each key that means nothing without another.
NEEDS = {
    **dict.fromkeys(("q_lora_rank", "rope_head_size", "value_head_size"), "kv_lora_rank"),
    **dict.fromkeys(_LINEAR_KEYS, "linear_attention"),
}
# These act on separate query, key and value projections, or replace them.
_NOT_WITH_MLA = ("qk_norm", "qkv_bias", "rotary_fraction", "attention", "lora_rank", "ia3", "prompts")


def attention_problems(config: "ModelConfig") -> Iterator[str]:
    """The contradictions among these keys."""
    if config.kv_lora_rank:
        for key in config.changed(*_NOT_WITH_MLA):
            yield f"model.{key} cannot be used with MLA (model.kv_lora_rank), which has projections of its own"
        if config.positions != "rotary":
            yield f"MLA (model.kv_lora_rank) needs model.positions=rotary, and not {config.positions}"
        if config.kv_head_count != config.heads:
            yield "MLA (model.kv_lora_rank) gives each head its own keys and values, so remove model.kv_heads"
        if config.rope_width >= config.head_width:
            yield f"model.rope_head_size must be below model.head_size ({config.head_width}), of which it is a part"
    if config.linear_attention:
        sizes = config.linear_sizes
        if sizes.value_heads % sizes.key_heads:
            yield f"model.linear_key_heads ({sizes.key_heads}) must divide model.linear_value_heads"
        if config.sliding_window:
            yield "model.sliding_window and model.linear_attention would apply to the same layers. Set only one"
        if config.positions == "relative":
            yield "model.linear_attention keeps no keys, so it cannot read Transformer-XL's memory"
        for key in config.changed("tying", "prompts", "head_gates"):
            yield f"model.{key} needs softmax attention in every layer, so it cannot have model.linear_attention"
    if config.attention_softcap and config.positions.startswith("relative"):
        yield "Relative positions are a part of the scores, which model.attention_softcap would leave uncapped"


def canonical(config: "ModelConfig") -> dict[str, Any]:
    """One spelling of the keys that can describe the same model in several ways."""
    keys: dict[str, Any] = {}
    if config.kv_lora_rank:
        keys |= {"rope_head_size": config.rope_width, "value_head_size": config.value_width}
    if any(config.has_linear_attention):
        return keys | {f"linear_{name}": size for name, size in config.linear_sizes._asdict().items()}
    return keys | {
        key: AttentionKeys.model_fields[key].default for key in ("linear_attention", *_LINEAR_KEYS)
    }
