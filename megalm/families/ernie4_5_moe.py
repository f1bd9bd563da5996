"""ERNIE 4.5 MoE: ERNIE 4.5 with shared experts, and softmax routing that a bias balances."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.ernie4_5 import Ernie45
from megalm.families.layer_types import layer_numbers, whole_number
from megalm.families.llama import Llama, llama_keys
from megalm.families.place import Place
from megalm.families.sparse import MTP_LAYER, SparseLlama, shared_expert_names


@register("family", "ernie4_5_moe")
class Ernie45MoE(SparseLlama):
    model_type = "ernie4_5_moe"
    architecture = "Ernie4_5_MoeForCausalLM"
    defaults = {
        **Ernie45.defaults,
        "experts": 64,
        "top_k": 6,
        "expert_hidden": 1536,
        "shared_experts": 2,
        "balance_bias": True,
    }
    keys = {
        **llama_keys(
            without=("bias", "attention_bias", "attention_dropout"),
            layers=28,
            hidden=2560,
            heads=20,
            kv_heads=4,
            ffn_hidden=12288,
            vocab_size=103424,
            max_positions=131072,
            norm_eps=1e-5,
            tie_embeddings=True,
        ),
        "experts": ("moe_num_experts", 64),
        "expert_hidden": ("moe_intermediate_size", 1536),
        "top_k": ("moe_k", 6),
        "shared_experts": ("moe_num_shared_experts", 2),
    }
    rope_theta = Ernie45.rope_theta
    fixed = {**Llama.fixed, "use_bias": False, "moe_norm_min": 1e-12, "moe_use_aux_free": True}
    idle = (
        *SparseLlama.idle,
        "moe_capacity",
        "moe_gate",
    )  # transformers takes the top k, and drops no token.
    names = {
        **shared_expert_names("shared_experts"),
        **SparseLlama.names,
        "feed_forward.router.choice_bias": "mlp.moe_statics.e_score_correction_bias",
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The layers with experts lie between two indices, and their numbers are multiples of an interval."""
        keys = super()._our_keys(settings)
        numbers = layer_numbers(keys["layers"])
        first, last, interval = (
            whole_number(f"moe_layer_{name}", settings.get(f"moe_layer_{name}", default), least)
            for name, default, least in (("start_index", 1, 0), ("end_index", -1, -1), ("interval", 1, 1))
        )
        span = numbers[first : None if last == -1 else last + 1]
        return keys | {
            "dense_layers": [number for number in numbers if number % interval or number not in span]
        }

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        sparse = [number for number, has_experts in enumerate(config.has_experts, 1) if has_experts] or [1]
        return {
            **super().write_config(config),
            "moe_layer_start_index": sparse[0] - 1,
            "moe_layer_end_index": sparse[-1] - 1,
            "moe_layer_interval": math.gcd(*sparse),
        }

    def place(self, name: str, config: ModelConfig) -> Place:
        return replace(super().place(name, config), as_row=name.endswith(".choice_bias"))

    def places(self, name: str, config: ModelConfig) -> list[Place]:
        if not name.endswith(".choice_bias"):
            return super().places(name, config)
        place = self.place(name, config)
        return [place, replace(place, name=place.name.replace(".mlp.", ".mlp.gate."))]

    def skipped(self, config: ModelConfig) -> dict[str, str]:
        return {r"model\.mtp_.*": MTP_LAYER}
