"""Qwen2-MoE and Qwen1.5-MoE: Qwen2 with small experts, and a gated shared one."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import read_windows, whole_number, write_switched_windows
from megalm.families.llama import llama_keys
from megalm.families.qwen2 import Qwen2
from megalm.families.sparse import QwenMoE, read_dense_layers, write_dense_layers


@register("family", "qwen2_moe")
class Qwen2MoE(QwenMoE):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
    defaults = {
        **Qwen2.defaults,
        "experts": 60,
        "top_k": 4,
        "expert_hidden": 1408,
        "normalize_top_k": False,
        "shared_experts": 1,
        "shared_expert_hidden": 5632,
        "shared_expert_gate": True,
    }
    keys = {
        **llama_keys(
            without=("bias", "attention_bias"),
            layers=24,
            hidden=2048,
            heads=16,
            kv_heads=16,
            ffn_hidden=5632,
            vocab_size=151936,
            max_positions=32768,
        ),
        "qkv_bias": ("qkv_bias", True),
        "experts": ("num_experts", 60),
        "expert_hidden": ("moe_intermediate_size", 1408),
        "shared_expert_hidden": ("shared_expert_intermediate_size", 5632),
        "top_k": ("num_experts_per_tok", 4),
        "normalize_top_k": ("norm_topk_prob", False),
    }
    idle = (*QwenMoE.idle, "max_window_layers")  # Unless it is read below.

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        return keys | read_dense_layers(settings, keys["layers"])

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        window = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None

        def slides(number: int) -> bool:
            last = whole_number("max_window_layers", settings.get("max_window_layers", 28), least=0)
            return number % 2 == 1 and number <= last

        return super()._attention_keys(settings, layers) | read_windows(settings, layers, window, slides)

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | write_dense_layers(config) | write_switched_windows(config)
