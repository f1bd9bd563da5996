"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import read_windows, whole_number, write_switched_windows
from megalm.families.llama import Llama, llama_keys


@register("family", "qwen2")
class Qwen2(Llama):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    defaults = {**Llama.defaults, "qkv_bias": True, "norm_eps": 1e-6, "rotary_base": 1e6}
    keys = llama_keys(
        without=("bias", "attention_bias"),
        kv_heads=32,
        ffn_hidden=22016,
        vocab_size=151936,
        max_positions=32768,
    )

    idle = ("max_window_layers",)  # Unless it is read below.

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        window = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None

        def slides(
            number: int,
        ) -> bool:  # Despite its name, the key counts the first layers, which have no window.
            return number > whole_number("max_window_layers", settings.get("max_window_layers", 28), least=0)

        return super()._attention_keys(settings, layers) | read_windows(settings, layers, window, slides)

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | write_switched_windows(config)
