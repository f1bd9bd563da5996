"""Mistral: Llama with a sliding window in every layer. In Ministral, some layers may have full attention."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import read_windows, write_windows
from megalm.families.llama import Llama, llama_keys


@register("family", "mistral")
class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    defaults = {**Llama.defaults, "sliding_window": 4096}
    keys = {
        **llama_keys(without=("bias", "attention_bias"), kv_heads=8, ffn_hidden=14336, max_positions=131072),
        "sliding_window": ("sliding_window", 4096),
    }
    fixed = {
        **Llama.fixed,
        "layer_types": None,
    }  # transformers' two ways to load a Mistral disagree about it.


@register("family", "ministral")
class Ministral(Mistral):
    model_type = "ministral"
    architecture = "MinistralForCausalLM"
    fixed = Llama.fixed

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        windows = read_windows(settings, layers, settings.get("sliding_window", 4096), lambda number: True)
        return super()._attention_keys(settings, layers) | windows

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | write_windows(config)
