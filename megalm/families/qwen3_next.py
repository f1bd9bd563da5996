"""Qwen3-Next: a hybrid of Gated DeltaNet and gated attention, with many small experts and a gated shared one."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.hybrid import HYBRID_KEYS, Hybrid
from megalm.families.llama import llama_keys
from megalm.families.place import Place
from megalm.families.sparse import QwenMoE, read_dense_layers, write_dense_layers

_QKVZ, _BETA_AND_DECAY = ("query", "key", "value", "gate"), ("beta", "decay")


@register("family", "qwen3_next")
class Qwen3Next(Hybrid, QwenMoE):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    defaults = {
        **Hybrid.defaults,
        "experts": 512,
        "top_k": 10,
        "expert_hidden": 512,
        "shared_experts": 1,
        "shared_expert_gate": True,
    }
    keys = {
        **llama_keys(
            without=("bias",),
            layers=48,
            hidden=2048,
            heads=16,
            kv_heads=2,
            head_size=256,
            ffn_hidden=5632,
            vocab_size=151936,
            max_positions=32768,
        ),
        **HYBRID_KEYS,
        "experts": ("num_experts", 512),
        "expert_hidden": ("moe_intermediate_size", 512),
        "shared_expert_hidden": ("shared_expert_intermediate_size", 512),
        "top_k": ("num_experts_per_tok", 10),
        "normalize_top_k": ("norm_topk_prob", True),
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = super()._our_keys(settings)
        return keys | read_dense_layers(settings, keys["layers"])

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | write_dense_layers(config)

    def _projection_place(self, module: str, part: str, config: ModelConfig) -> Place:
        """The parts are fused key head by key head."""
        sizes = config.linear_sizes
        group = sizes.value_heads // sizes.key_heads
        if part in _BETA_AND_DECAY:
            return Place(
                f"{module}.in_proj_ba.weight", part=_BETA_AND_DECAY.index(part), sizes=(group, group)
            )
        rows = (sizes.key_size, sizes.key_size, group * sizes.value_size, group * sizes.value_size)
        return Place(f"{module}.in_proj_qkvz.weight", part=_QKVZ.index(part), sizes=rows)
