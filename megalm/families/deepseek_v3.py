"""DeepSeek-V3: MLA, dense first layers, a shared expert, and sigmoid routing that a bias balances."""

import math
from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import whole_number
from megalm.families.llama import Llama, llama_keys
from megalm.families.rope import read_rope
from megalm.families.sparse import DeepseekMoE, deepseek_moe_keys

_MSCALES = ("mscale", "mscale_all_dim")


def _mscale(stretch: float, weight: float) -> float:
    """YaRN's factor, with a `weight` on its logarithm."""
    return 1 + 0.1 * weight * math.log(max(1.0, stretch))


def _weight_of(stretch: float, mscale: float) -> float:
    return round((mscale - 1) / (0.1 * math.log(stretch)), 9)


@register("family", "deepseek_v3")
class DeepseekV3(DeepseekMoE):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    defaults = {
        **Llama.defaults,
        "norm_eps": 1e-6,
        "kv_lora_rank": 512,
        "rotary_interleaved": True,
        "experts": 256,
        "top_k": 8,
        "expert_hidden": 2048,
        "shared_experts": 1,
        "router_scores": "sigmoid",
        "router_scale": 2.5,
        "balance_bias": True,
    }
    keys = {
        **llama_keys(
            without=("bias", "head_size"),
            layers=61,
            hidden=7168,
            heads=128,
            kv_heads=128,
            ffn_hidden=18432,
            vocab_size=129280,
            max_positions=4096,
        ),
        "kv_lora_rank": ("kv_lora_rank", 512),
        "q_lora_rank": ("q_lora_rank", 1536),
        "rope_head_size": ("qk_rope_head_dim", 64),
        "value_head_size": ("v_head_dim", 128),
        "rotary_interleaved": ("rope_interleave", True),
        **deepseek_moe_keys(),
    }
    plain_head_size = 128  # transformers' default for the features of a head that have no RoPE.
    fixed = {**Llama.fixed, **DeepseekMoE.fixed}
    idle = (
        *DeepseekMoE.idle,
        "head_dim",
        "qk_head_dim",
    )  # transformers derives these two from the other sizes.
    names = {
        "attention.query_down": "self_attn.q_a_proj",
        "attention.query_latent_norm": "self_attn.q_a_layernorm",
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_latent_norm": "self_attn.kv_a_layernorm",
        "attention.kv_up": "self_attn.kv_b_proj",
        "attention.query_up": "self_attn.q_b_proj",
        **DeepseekMoE.names,
    }

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        """The two mscales scale the rotated features, and the whole scores."""
        sizes = {"qk_nope_head_dim": self.plain_head_size, "qk_rope_head_dim": 64}
        head_size = sum(whole_number(key, settings.get(key, default)) for key, default in sizes.items())
        keys = read_rope(settings, settings.get("rope_theta", self.rope_theta), own_keys=_MSCALES)
        rotated, whole = (keys.pop(key, None) or 0 for key in _MSCALES)
        if whole and isinstance(stretch := keys.get("rotary_stretch"), int | float):
            if not all(isinstance(value, int | float) for value in (rotated, whole)):
                raise ValueError("mscale and mscale_all_dim must be numbers")
            keys["attention_scale"] = head_size**-0.5 * _mscale(stretch, whole) ** 2
            if rotated and keys.get("yarn"):
                keys.setdefault("yarn_attention_factor", _mscale(stretch, rotated) / _mscale(stretch, whole))
        return keys | {"head_size": head_size}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        settings, stretch = super().write_config(config), config.rotary_stretch
        settings["qk_nope_head_dim"] = config.head_width - config.rope_width
        if config.attention_scale and stretch > 1:
            whole = (config.attention_scale * config.head_width**0.5) ** 0.5
            settings["rope_scaling"]["mscale_all_dim"] = _weight_of(stretch, whole)
            if config.yarn_attention_factor:  # Other programs read this in place of attention_factor.
                settings["rope_scaling"]["mscale"] = _weight_of(stretch, whole * config.yarn_attention_factor)
        return settings

    def renamed(self, name: str, config: ModelConfig) -> str:
        name = super().renamed(name, config)
        return name if config.q_lora_rank else name.replace("q_b_proj", "q_proj")
