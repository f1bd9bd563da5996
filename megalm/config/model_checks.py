"""Finds keys of the model section that contradict each other, or that would have no effect."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megalm.config import attention_keys, expert_keys, research

if TYPE_CHECKING:
    from megalm.config.model import ModelConfig

_YARN_KEYS = ("yarn_beta_fast", "yarn_beta_slow", "yarn_attention_factor", "yarn_truncate")
_ROPE_KEYS = (
    *("rotary_base", "rotary_stretch", "rotary_original_positions", "rotary_fraction", "rotary_interleaved"),
    *("window_rotary_base", "no_rope_every", "yarn", *_YARN_KEYS),
)
# The position encoding that each of these keys belongs to.
KEYS_OF_SCHEMES = {
    **dict.fromkeys(_ROPE_KEYS, "rotary"),
    **dict.fromkeys(("memory", "attention_span"), "relative"),
    "rotary_width": "rotary_pairs",
}
FULL_ATTENTION_KEYS = ("full_attention_every", "full_attention_layers")
# Each key means something only if the other is set.
_NEEDS = {
    **research.NEEDS,
    **attention_keys.NEEDS,
    **expert_keys.NEEDS,
    **dict.fromkeys(_YARN_KEYS, "yarn"),
    "window_rotary_base": "sliding_window",
    "yarn": "rotary_original_positions",
    "attention_scale": "scale_attention",
}
_DECODER_ONLY = ("linear_attention", "kv_lora_rank", "mtp_layers", "first_dense_layers", "dense_layers")


def why_meaningless(config: "ModelConfig", key: str) -> str | None:
    """If `key` has no effect in this config, the words that finish the message "KEY means nothing ..."."""
    if key in _NEEDS and not getattr(config, _NEEDS[key]):
        return f"without model.{_NEEDS[key]}"
    if key in FULL_ATTENTION_KEYS and not (config.sliding_window or config.linear_attention):
        return "without model.sliding_window or model.linear_attention"
    if key == "swiglu_limit" and config.activation != "clamped_swiglu":
        return f"where model.activation is {config.activation}"
    if key in KEYS_OF_SCHEMES and KEYS_OF_SCHEMES[key] not in (config.positions, config.encoder_positions):
        return f"where model.positions is {config.positions}"
    return None


def model_problems(config: "ModelConfig") -> Iterator[str]:
    """Yield a message for each problem. Later checks rely on the earlier ones, so report only the first."""
    for prefix, stack in config.stacks().items():
        yield from _head_problems(stack, prefix)
        yield from _position_problems(stack, prefix)
        if len(placements := stack.changed("post_norm", "norm_placement", "parallel_residual")) > 1:
            yield f"model.{placements[0]} and model.{placements[1]} each choose a kind of block. Set only one"
        yield from research.research_problems(stack, prefix)
    for key in config.changed():
        if (reason := why_meaningless(config, key)) and (key, config.memory) != ("memory", 0):
            yield f"model.{key} means nothing {reason}"
    if (last := max(config.full_attention_layers, default=0)) > config.layers:
        yield f"model.full_attention_layers names layer {last}, and there are {config.layers}"
    if config.yarn_beta_fast <= config.yarn_beta_slow:
        yield "model.yarn_beta_fast must be above model.yarn_beta_slow"
    yield from attention_keys.attention_problems(config)
    yield from expert_keys.expert_problems(config)
    yield from _mup_problems(config)
    if config.logit_softcap and config.learned_temperature:
        yield "model.logit_softcap bounds the logits, so model.learned_temperature cannot scale them"
    for key in config.changed("tying", "adaptors", "memory") if config.mtp_layers else ():
        if getattr(config, key):
            yield f"model.{key} describes only the main layers, so it cannot have model.mtp_layers"
    yield from _encoder_problems(config)


def _head_problems(stack: "ModelConfig", prefix: str) -> Iterator[str]:
    heads = f"model.{prefix}heads ({stack.heads})"
    if stack.head_size is None and stack.hidden % stack.heads:
        yield f"{heads} must divide model.hidden ({stack.hidden})"
    if stack.heads % stack.kv_head_count:
        yield f"model.kv_heads ({stack.kv_heads}) must divide {heads}"


def _position_problems(stack: "ModelConfig", prefix: str) -> Iterator[str]:
    rotated, head_width = stack.rope_width, stack.head_width
    if stack.positions == "rotary" and (rotated % 2 or not rotated):
        share = f", of which {rotated} would be rotated" if stack.rotary_fraction != 1 else ""
        yield f"RoPE rotates pairs of features, and a head has {head_width}{share}"
    if stack.positions == "xpos" and head_width % 4:
        yield f"xpos rotates pairs in half of a head's features, and a head has {head_width}"
    if stack.positions == "alibi_halves" and (not prefix or stack.heads % 2):
        yield "alibi_halves is for model.encoder_positions, with an even number of heads"
    if stack.positions == "buckets_both" and not prefix:
        yield "buckets_both looks ahead too, so it is for model.encoder_positions"
    if stack.positions == "rotary_pairs" and (rotated % 2 or not 0 < rotated <= head_width):
        yield f"rotary_pairs rotates pairs, in {rotated} of a head's {head_width} features"
    if stack.score_scale != head_width**-0.5 and stack.positions.startswith("relative"):
        yield (
            "Relative positions are scaled with the scores, so they need model.scale_attention, and no "
            "model.attention_scale"
        )


def _mup_problems(config: "ModelConfig") -> Iterator[str]:
    if not config.mup_base_hidden:
        return
    for key in config.changed("post_norm", "scale_output", "embedding_rank"):
        yield f"model.mup_base_hidden scales the output head in a way that model.{key} would change"
    if config.scale_embedding:
        yield (
            "model.mup_base_hidden keeps the embeddings at one size for any width, and model.scale_embedding "
            "multiplies them by sqrt(hidden). Set model.scale_embedding=false"
        )
    if config.init not in ("scaled", "normal") or config.has_registered_parts:
        yield "model.mup_base_hidden needs model.init=scaled or normal, and megalm's own layers"


def _encoder_problems(config: "ModelConfig") -> Iterator[str]:
    if not config.has_encoder:
        encoder_keys = [key for key in type(config).model_fields if "encoder" in key]
        for key in config.changed("token_layout", "wait_k", *encoder_keys):
            yield f"model.{key} means nothing where model.arch is {config.arch}, with no encoder"
        return
    for key in config.changed(*_DECODER_ONLY):
        yield f"model.{key} is for decoder-only models, and model.arch is {config.arch}"
    if any(stack.positions in ("relative", "relative_capped") for stack in config.stacks().values()):
        yield f"Relative positions only look back, so model.arch={config.arch} cannot have them"
