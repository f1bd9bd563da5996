"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list in its config.json that says which of them have experts."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.deepseek_v3 import DeepseekV3
from megalm.families.layer_types import layer_numbers, read_kinds
from megalm.families.llama import adapted_keys

_DENSE, _SPARSE = "dense", "sparse"


@register("family", "glm4_moe_lite")
class Glm4MoELite(DeepseekV3):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    defaults = {
        **DeepseekV3.defaults,
        "norm_eps": 1e-5,
        "rotary_base": 1e6,
        "experts": 64,
        "top_k": 4,
        "expert_hidden": 1536,
        "router_scale": 1.8,
    }
    keys = adapted_keys(
        DeepseekV3.keys,
        without=("first_dense_layers",),
        defaults={
            "layers": 47,
            "hidden": 2048,
            "heads": 20,
            "kv_heads": 20,
            "ffn_hidden": 10240,
            "vocab_size": 154880,
            "max_positions": 202752,
            "norm_eps": 1e-5,
            "q_lora_rank": 768,
            "value_head_size": 256,
            "experts": 64,
            "expert_hidden": 1536,
            "top_k": 4,
            "router_scale": 1.8,
            "expert_groups": 1,
            "top_groups": 1,
        },
    )
    plain_head_size = 192

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        # Other programs read this key. transformers, without the list, makes exactly one layer dense.
        if (first := settings.get("first_k_dense_replace", 1)) != 1 and not settings.get("mlp_layer_types"):
            raise ValueError(
                f"first_k_dense_replace is {first!r:.80}, so mlp_layer_types must list the layers"
            )
        usual = [_SPARSE if number > 1 else _DENSE for number in layer_numbers(keys["layers"])]
        kinds = read_kinds(settings, "mlp_layer_types", usual, (_DENSE, _SPARSE))
        return keys | {"dense_layers": [number for number, kind in enumerate(kinds, 1) if kind == _DENSE]}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        has_experts = config.has_experts if config.experts else [True] * config.layers
        return {
            **super().write_config(config),
            "mlp_layer_types": [_SPARSE if sparse else _DENSE for sparse in has_experts],
            "first_k_dense_replace": has_experts.index(True),
        }
