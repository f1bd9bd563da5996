"""Phi-3 and Phi-4: Llama with fused projections. Their long-context versions need LongRoPE, which megalm lacks."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import Inexpressible
from megalm.families.fused import FusedLlama
from megalm.families.llama import llama_keys
from megalm.families.place import Place

_QKV = ("attention.query", "attention.key", "attention.value")


@register("family", "phi3")
class Phi3(FusedLlama):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    keys = {
        **llama_keys(
            without=("bias", "attention_bias"),
            hidden=3072,
            ffn_hidden=8192,
            vocab_size=32064,
            max_positions=4096,
            norm_eps=1e-5,
        ),
        "sliding_window": ("sliding_window", None),
        "dropout": ("resid_pdrop", 0.0),
    }
    partial_rotary_factor = 1.0
    fixed = {}
    idle = (
        "embd_pdrop",
        "original_max_position_embeddings",
    )  # The first is unused, and the second is LongRoPE's.
    names = {**FusedLlama.names, **dict.fromkeys(_QKV, "self_attn.qkv_proj")}

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        keys = super()._attention_keys(settings, layers)
        if (
            "rotary_stretch" in keys
        ):  # In this family, transformers takes any scaling for LongRoPE or refuses it.
            raise Inexpressible(
                "rope_scaling", settings.get("rope_scaling") or settings.get("rope_parameters")
            )
        return keys

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        unscaled = {"rope_scaling": None, "original_max_position_embeddings": config.max_positions}
        return super().write_config(config) | unscaled

    def place(self, name: str, config: ModelConfig) -> Place:
        query_width, kv_width = config.heads * config.head_width, config.kv_head_count * config.head_width
        for number, part in enumerate(_QKV):
            if f"{part}." in name:
                return Place(self.renamed(name, config), part=number, sizes=(query_width, kv_width, kv_width))
        return super().place(name, config)
