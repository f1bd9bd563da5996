"""DeepSeek-V3: MLA, dense first layers, a shared expert, and sigmoid routing that a bias balances."""

import math
from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import whole_number
from megalm.families.llama import Llama, llama_keys
from megalm.families.rope import read_rope
from megalm.families.sparse import SparseLlama

_MSCALES = ("mscale", "mscale_all_dim")


def _mscale(stretch: float, weight: float) -> float:
    """YaRN's factor, with a `weight` on its logarithm."""
    return 1 + 0.1 * weight * math.log(max(1.0, stretch))


def _weight_of(stretch: float, mscale: float) -> float:
    return round((mscale - 1) / (0.1 * math.log(stretch)), 9)


@register("family", "deepseek_v3")
class DeepseekV3(SparseLlama):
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
        "experts": ("n_routed_experts", 256),
        "expert_hidden": ("moe_intermediate_size", 2048),
        "top_k": ("num_experts_per_tok", 8),
        "shared_experts": ("n_shared_experts", 1),
        "first_dense_layers": ("first_k_dense_replace", 3),
        "normalize_top_k": ("norm_topk_prob", True),
        "router_scale": ("routed_scaling_factor", 2.5),
        "expert_groups": ("n_group", 8),
        "top_groups": ("topk_group", 4),
    }
    # DeepSeek's own code reads these, and transformers assumes them.
    fixed = {**Llama.fixed, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    idle = (
        *SparseLlama.idle,
        *("aux_loss_alpha", "seq_aux", "ep_size", "num_nextn_predict_layers", "num_mtp_layers"),
        *("head_dim", "qk_head_dim"),  # transformers derives them from the other sizes.
    )
    names = {
        "attention.query_down": "self_attn.q_a_proj",
        "attention.query_latent_norm": "self_attn.q_a_layernorm",
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_latent_norm": "self_attn.kv_a_layernorm",
        "attention.kv_up": "self_attn.kv_b_proj",
        "attention.query_up": "self_attn.q_b_proj",
        "feed_forward.shared.gate": "mlp.shared_experts.gate_proj",
        "feed_forward.shared.up": "mlp.shared_experts.up_proj",
        "feed_forward.shared.output": "mlp.shared_experts.down_proj",
        **SparseLlama.names,
    }

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        """The two mscales scale the rotated features, and the whole scores."""
        sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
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
        settings["num_nextn_predict_layers"] = 0
        if config.attention_scale and stretch > 1:
            whole = (config.attention_scale * config.head_width**0.5) ** 0.5
            settings["rope_scaling"]["mscale_all_dim"] = _weight_of(stretch, whole)
            if config.yarn_attention_factor:  # Other programs read this in place of attention_factor.
                settings["rope_scaling"]["mscale"] = _weight_of(stretch, whole * config.yarn_attention_factor)
        return settings

    def renamed(self, name: str, config: ModelConfig) -> str:
        name = super().renamed(name, config)
        return name if config.q_lora_rank else name.replace("q_b_proj", "q_proj")

    def skipped(self, config: ModelConfig) -> dict[str, str]:
        return {rf"model\.layers\.{config.layers}\..*": "the layer for multi-token prediction"}
