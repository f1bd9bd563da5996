"""Gemma 3's text model: norms on both sides of each sublayer, and a sliding window in five of six layers."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.gemma import Gemma
from megalm.families.gemma2 import Gemma2
from megalm.families.layer_types import read_windows, whole_number
from megalm.families.llama import adapted_keys
from megalm.families.rope import read_two_ropes, write_two_ropes


@register("family", "gemma3_text")
class Gemma3(Gemma2):
    model_type = "gemma3_text"
    multimodal = "gemma3"
    architecture = "Gemma3ForCausalLM"
    defaults = {
        **Gemma.defaults,
        "norm_placement": "both",
        "qk_norm": True,
        "sliding_window": 1024,
        "full_attention_every": 6,
        "rotary_base": 1e6,
        "window_rotary_base": 10000.0,
    }
    keys = adapted_keys(
        Gemma2.keys,
        without=("attention_softcap",),
        defaults={"vocab_size": 262208, "max_positions": 131072, "logit_softcap": None},
    )
    fixed = {**Gemma.fixed, "attn_logit_softcapping": None}  # transformers reads it, and does not apply it.

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        every = whole_number("sliding_window_pattern", settings.get("sliding_window_pattern", 6))
        windows = read_windows(
            settings, layers, settings.get("sliding_window", 4096), lambda n: n % every > 0
        )
        bases = settings.get("rope_theta", 1e6), settings.get("rope_local_base_freq", 10000.0)
        return windows | read_two_ropes(settings, *bases, has_windows=bool(windows["sliding_window"]))

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return {
            **super().write_config(config),
            "rope_parameters": write_two_ropes(config),
            "rope_local_base_freq": config.window_rotary_base or config.rotary_base,
        }

    def skipped(self, config: ModelConfig) -> dict[str, str]:
        return {r"(model\.)?(vision_tower|multi_modal_projector)\..*": "the vision encoder"}
