"""MiniMax-M2: many small experts with sigmoid routing that a bias balances, QK-norm of all heads, and partial RoPE."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import Inexpressible
from megalm.families.layer_types import layer_numbers, whole_number
from megalm.families.llama import Llama, llama_keys
from megalm.families.mixtral import Mixtral
from megalm.families.rope import read_rope


@register("family", "minimax_m2")
class MiniMaxM2(Mixtral):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    defaults = {
        **Llama.defaults,
        "norm_eps": 1e-6,
        "qk_norm": "projection",
        "rotary_base": 5e6,
        "rotary_fraction": 0.5,
        "experts": 256,
        "top_k": 8,
        "expert_hidden": 1536,
        "router_scores": "sigmoid",
        "balance_bias": True,
    }
    keys = {
        **llama_keys(
            without=("bias", "attention_bias", "ffn_hidden"),
            layers=62,
            hidden=3072,
            heads=48,
            kv_heads=8,
            head_size=128,
            vocab_size=200064,
            max_positions=196608,
        ),
        "experts": ("num_local_experts", 256),
        "expert_hidden": ("intermediate_size", 1536),
        "top_k": ("num_experts_per_tok", 8),
    }
    rope_theta = 5e6
    partial_rotary_factor = 1.0
    # MiniMax's own code reads these, and transformers assumes them.
    fixed = {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        **{f"layernorm_{part}_beta": 1.0 for part in ("full_attention", "linear_attention", "mlp")},
    }
    idle = (*Mixtral.idle, "mlp_intermediate_size", "shared_moe_mode")  # They describe layers that it lacks.
    names = {**Mixtral.names, "feed_forward.router.choice_bias": "block_sparse_moe.e_score_correction_bias"}

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        if (kinds := settings.get("attn_type_list")) and kinds != [1] * len(layer_numbers(layers)):
            raise Inexpressible("attn_type_list", kinds, ["only 1, for full attention"])
        fraction = 1.0
        if (rotated := settings.get("rotary_dim")) is not None:
            fraction = whole_number("rotary_dim", rotated) / whole_number(
                "head_dim", settings.get("head_dim", 128)
            )
        base = settings.get("rope_theta", self.rope_theta)
        return read_rope(settings, base, settings.get("partial_rotary_factor", fraction))

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | {"rotary_dim": config.rope_width or config.head_width}
