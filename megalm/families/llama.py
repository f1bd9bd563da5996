"""Llama: RMSNorm, RoPE, SwiGLU and no biases. Most newer families are subclasses of it."""

from collections.abc import Collection, Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import TransformersFamily, our_choice, their_choice
from megalm.families.rope import read_rope, write_scaling

_KEYS = {
    "layers": ("num_hidden_layers", 32),
    "hidden": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "ffn_hidden": ("intermediate_size", 11008),
    "vocab_size": ("vocab_size", 32000),
    "max_positions": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "bias": ("mlp_bias", False),
    "attention_bias": ("attention_bias", False),
    "tie_embeddings": ("tie_word_embeddings", False),
    "attention_dropout": ("attention_dropout", 0.0),
}


def adapted_keys(
    keys: Mapping[str, tuple[str, Any]], without: Collection[str], defaults: Mapping[str, Any]
) -> dict[str, tuple[str, Any]]:
    """A table of config keys, for a family that lacks some and has other `defaults` in transformers."""
    return {
        ours: (theirs, defaults.get(ours, default))
        for ours, (theirs, default) in keys.items()
        if ours not in without
    }


def llama_keys(without: Collection[str] = (), **defaults: Any) -> dict[str, tuple[str, Any]]:
    """Llama's table of config keys, adapted to another family."""
    return adapted_keys(_KEYS, without, defaults)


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
    keys = llama_keys()
    rope_theta = 10000.0  # transformers' default.
    partial_rotary_factor: float | None = None  # transformers' default, in a family that has partial RoPE.
    activation_key = ("hidden_act", "silu")
    activations = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
    fixed = {"partial_rotary_factor": 1.0}
    names = {
        "embedding.tokens": "model.embed_tokens",
        "embedding.head": "lm_head",
        "final_norm": "model.norm",
        "blocks": "model.layers",
        "attention_norm": "input_layernorm",
        "feed_forward_norm": "post_attention_layernorm",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        **{f"attention.{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value", "output")},
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.output": "mlp.down_proj",
    }

    @property
    def keeps_unknown_fields(self) -> bool:  # type: ignore[override]
        return self.model_type == "llama"

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        keys |= self._attention_keys(settings, keys["layers"])
        return {
            **keys,
            "arch": self.model_type,
            "activation": our_choice(settings, *self.activation_key, self.activations),
        }

    def _their_key(self, key: str) -> str:
        of_rope = {"rotary_base": "rope_theta", "rotary_fraction": "partial_rotary_factor"}
        return of_rope.get(key) or super()._their_key(key)

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        """megalm's keys for RoPE and for any sliding windows."""
        fraction = self.partial_rotary_factor and settings.get(
            "partial_rotary_factor", self.partial_rotary_factor
        )
        return read_rope(settings, settings.get("rope_theta", self.rope_theta), fraction)

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return {
            **super().write_config(config),
            self.activation_key[0]: their_choice(config.activation, self.activations),
            "rope_theta": config.rotary_base,
            "rope_scaling": write_scaling(config),
            **({"partial_rotary_factor": config.rotary_fraction} if self.partial_rotary_factor else {}),
            "pad_token_id": None,  # Some families default to an id of their own tokenizer. An export sets the real one.
        }
