"""Gemma 2: Gemma with norms on both sides of each sublayer, a window in every other layer, and soft-capping."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.gemma import Gemma
from megalm.families.layer_types import read_windows, whole_number, write_windows
from megalm.families.llama import Llama, llama_keys


@register("family", "gemma2")
class Gemma2(Gemma):
    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"
    defaults = {
        **Gemma.defaults,
        "norm_placement": "both",
        "sliding_window": 4096,
        "full_attention_every": 2,
        "attention_softcap": 50.0,
        "logit_softcap": 30.0,
    }
    keys = {
        **llama_keys(
            without=("bias",),
            layers=26,
            hidden=2304,
            heads=8,
            kv_heads=4,
            head_size=256,
            ffn_hidden=9216,
            vocab_size=256000,
            max_positions=8192,
            tie_embeddings=True,
        ),
        "attention_softcap": ("attn_logit_softcapping", 50.0),
        "logit_softcap": ("final_logit_softcapping", 30.0),
    }
    activation_key = ("hidden_activation", "gelu_pytorch_tanh")
    activations = Llama.activations
    idle = ("hidden_act", "sliding_window_size")  # Copies of other keys.
    names = {
        **Llama.names,
        "feed_forward_norm": "pre_feedforward_layernorm",
        "attention_output_norm": "post_attention_layernorm",
        "feed_forward_output_norm": "post_feedforward_layernorm",
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        scalar = whole_number("query_pre_attn_scalar", settings.get("query_pre_attn_scalar", 256))
        return keys | {"attention_scale": None if scalar == keys["head_size"] else scalar**-0.5}

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        windows = read_windows(
            settings, layers, settings.get("sliding_window", 4096), lambda number: number % 2 == 1
        )
        return super()._attention_keys(settings, layers) | windows

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        scalar = max(1, round(config.score_scale**-2))
        return super().write_config(config) | write_windows(config) | {"query_pre_attn_scalar": scalar}
