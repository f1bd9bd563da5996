"""GLM-4.5 to GLM-4.7: DeepSeek-V3's experts, with GQA, partial RoPE and biases on the queries, keys and values."""

from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys
from megalm.families.sparse import DeepseekMoE, deepseek_moe_keys


@register("family", "glm4_moe")
class Glm4MoE(DeepseekMoE):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    defaults = {
        **Llama.defaults,
        "qkv_bias": True,
        "rotary_base": 1e6,
        "rotary_fraction": 0.5,
        "experts": 128,
        "top_k": 8,
        "expert_hidden": 1408,
        "shared_experts": 1,
        "router_scores": "sigmoid",
        "balance_bias": True,
    }
    keys = {
        **llama_keys(
            without=("bias", "attention_bias"),
            layers=46,
            heads=96,
            kv_heads=8,
            ffn_hidden=10944,
            vocab_size=151552,
            max_positions=131072,
            norm_eps=1e-5,
        ),
        "qkv_bias": ("attention_bias", False),
        "qk_norm": ("use_qk_norm", False),
        **deepseek_moe_keys(
            experts=128,
            expert_hidden=1408,
            first_dense_layers=1,
            router_scale=1.0,
            expert_groups=1,
            top_groups=1,
        ),
    }
    partial_rotary_factor = 0.5

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | {"use_qk_norm": bool(config.qk_norm)}
