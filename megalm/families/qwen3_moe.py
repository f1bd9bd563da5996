"""Qwen3-MoE: Qwen3 with many small experts."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.llama import llama_keys
from megalm.families.qwen3 import Qwen3
from megalm.families.sparse import SparseLlama, read_dense_layers, write_dense_layers


@register("family", "qwen3_moe")
class Qwen3MoE(SparseLlama):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    defaults = {**Qwen3.defaults, "experts": 128, "top_k": 8, "expert_hidden": 768}
    keys = {
        **llama_keys(
            without=("bias",),
            layers=24,
            hidden=2048,
            kv_heads=4,
            ffn_hidden=6144,
            vocab_size=151936,
            max_positions=32768,
        ),
        "experts": ("num_experts", 128),
        "expert_hidden": ("moe_intermediate_size", 768),
        "top_k": ("num_experts_per_tok", 8),
        "normalize_top_k": ("norm_topk_prob", False),
    }
    idle = (*SparseLlama.idle, "max_window_layers")  # transformers gives every layer the window.

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        window = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None
        return keys | read_dense_layers(settings, keys["layers"]) | {"sliding_window": window}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        window = {"use_sliding_window": bool(config.sliding_window), "sliding_window": config.sliding_window}
        return super().write_config(config) | write_dense_layers(config) | window
