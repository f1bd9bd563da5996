"""Gemma 3's text model: norms on both sides of each sublayer, and a sliding window in five of six layers."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import read_windows, whole_number, write_windows
from megalm.families.llama import Llama, llama_keys
from megalm.families.rope import read_two_ropes, write_two_ropes


@register("family", "gemma3_text")
class Gemma3(Llama):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    defaults = {
        **Llama.defaults,
        "norm": "rms_zero_centered",
        "norm_eps": 1e-6,
        "norm_placement": "both",
        "qk_norm": True,
        "activation": "geglu",
        "scale_embedding": True,
        "tie_embeddings": True,
        "sliding_window": 1024,
        "full_attention_every": 6,
        "rotary_base": 1e6,
        "window_rotary_base": 10000.0,
    }
    keys = llama_keys(
        without=("bias",),
        layers=26,
        hidden=2304,
        heads=8,
        kv_heads=4,
        head_size=256,
        ffn_hidden=9216,
        vocab_size=262208,
        max_positions=131072,
        tie_embeddings=True,
    ) | {"logit_softcap": ("final_logit_softcapping", None)}
    activation_key = ("hidden_activation", "gelu_pytorch_tanh")
    fixed = {
        **Llama.fixed,
        "attn_logit_softcapping": None,  # transformers reads it, and does not apply it.
        "use_bidirectional_attention": False,
    }
    names = {
        **Llama.names,
        "feed_forward_norm": "pre_feedforward_layernorm",
        "attention_output_norm": "post_attention_layernorm",
        "feed_forward_output_norm": "post_feedforward_layernorm",
    }

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        every = whole_number("sliding_window_pattern", settings.get("sliding_window_pattern", 6))
        windows = read_windows(
            settings, layers, settings.get("sliding_window", 4096), lambda n: n % every > 0
        )
        bases = settings.get("rope_theta", 1e6), settings.get("rope_local_base_freq", 10000.0)
        ropes = read_two_ropes(settings, *bases, has_windows=bool(windows["sliding_window"]))
        scalar = whole_number("query_pre_attn_scalar", settings.get("query_pre_attn_scalar", 256))
        is_usual = scalar == settings.get(*self.keys["head_size"])
        return windows | ropes | {"attention_scale": None if is_usual else scalar**-0.5}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return {
            **super().write_config(config),
            **write_windows(config),
            "rope_parameters": write_two_ropes(config),
            "rope_local_base_freq": config.window_rotary_base or config.rotary_base,
            "query_pre_attn_scalar": max(1, round(config.score_scale**-2)),
        }
