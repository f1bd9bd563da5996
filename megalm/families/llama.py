"""Llama: RMSNorm, RoPE, SwiGLU and no biases."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import Inexpressible, TransformersFamily, our_choice, their_choice

_GATES = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
_ROPE_TYPES = ("default", "linear", "llama3")
_FADE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@register("family", "llama")
class Llama(TransformersFamily):
    model_type = "llama"
    defaults = {
        "norm": "rms",
        "positions": "rotary",
        "activation": "swiglu",
        "bias": False,
        "tie_embeddings": False,
        "dropout": 0.0,
    }
    architecture = "LlamaForCausalLM"
    prefix = "model."
    leftovers = r".*\.rotary_emb\.inv_freq"
    ties = {"lm_head.weight": "model.embed_tokens.weight"}
    keys = {
        "layers": ("num_hidden_layers", 32),
        "hidden": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "ffn_hidden": ("intermediate_size", 11008),
        "vocab_size": ("vocab_size", 32000),
        "max_positions": ("max_position_embeddings", 2048),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "bias": ("attention_bias", False),
        "tie_embeddings": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
    }
    fixed = {"partial_rotary_factor": 1.0}
    names = {
        "embedding.tokens": "model.embed_tokens",
        "embedding.head": "lm_head",
        "final_norm": "model.norm",
        "blocks": "model.layers",
        "attention_norm": "input_layernorm",
        "feed_forward_norm": "post_attention_layernorm",
        **{f"attention.{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value", "output")},
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.output": "mlp.down_proj",
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        if settings.get("mlp_bias", False) != keys["bias"]:
            raise ValueError("mlp_bias and attention_bias differ, and megalm has one setting for both")
        activation = our_choice(settings, "hidden_act", "silu", _GATES)
        return {**keys, **_rotary_keys(settings), "arch": self.model_type, "activation": activation}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        scaling: dict[str, Any] | None = None
        if config.rotary_stretch != 1:
            scaling = {"rope_type": "linear", "factor": config.rotary_stretch}
        if original := config.rotary_original_positions:
            scaling = {"rope_type": "llama3", "factor": config.rotary_stretch, **_FADE}
            scaling["original_max_position_embeddings"] = original
        # In the older spelling, which every version reads.
        rotary = {"rope_theta": config.rotary_base, "rope_scaling": scaling}
        activation = their_choice(config.activation, _GATES)
        return {**super().write_config(config), **rotary, "hidden_act": activation, "mlp_bias": config.bias}


def _rotary_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if not isinstance(rope, dict):
        raise Inexpressible(key, rope)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise Inexpressible(f"{key}.partial_rotary_factor", rope["partial_rotary_factor"])
    keys = {"rotary_base": rope.get("rope_theta", settings.get("rope_theta", 10000.0))}
    type_key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.get(type_key, "default")
    if kind not in _ROPE_TYPES:
        raise Inexpressible(f"{key}.{type_key}", kind, _ROPE_TYPES)
    if kind == "llama3":
        for name, only in _FADE.items():
            if rope.get(name) != only:
                raise Inexpressible(f"{key}.{name}", rope.get(name), [only])
        keys["rotary_original_positions"] = rope.get("original_max_position_embeddings", 0)
    return keys if kind == "default" else {**keys, "rotary_stretch": rope.get("factor")}
