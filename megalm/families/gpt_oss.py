"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import read_windows, write_windows
from megalm.families.llama import Llama, llama_keys
from megalm.families.place import Place
from megalm.families.sparse import SparseLlama, expert_tensor

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@register("family", "gpt_oss")
class GptOss(SparseLlama):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    defaults = {
        **Llama.defaults,
        "activation": "clamped_swiglu",
        "attention_bias": True,
        "attention_sinks": True,
        "sliding_window": 128,
        "full_attention_every": 2,
        "rotary_base": 150000.0,
        "experts": 32,
        "top_k": 4,
        "expert_hidden": 2880,
        "expert_bias": True,
    }
    keys = {
        **llama_keys(
            without=("bias", "ffn_hidden"),
            layers=36,
            hidden=2880,
            heads=64,
            kv_heads=8,
            head_size=64,
            vocab_size=201088,
            max_positions=131072,
            norm_eps=1e-5,
            attention_bias=True,
        ),
        "experts": ("num_local_experts", 128),
        "expert_hidden": ("intermediate_size", 2880),
        "top_k": ("num_experts_per_tok", 4),
        "swiglu_limit": ("swiglu_limit", 7.0),
    }
    rope_theta = 150000.0
    activations = {"silu": "clamped_swiglu"}
    fixed = {**Llama.fixed, "swiglu_alpha": 1.702}
    idle = (*SparseLlama.idle, "experts_per_token", "initial_context_length")  # Copies of other keys.
    names = {
        "attention.sinks.weight": "self_attn.sinks",
        **SparseLlama.names,
        "feed_forward.router": "mlp.router",
    }

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        windows = read_windows(
            settings, layers, settings.get("sliding_window", 128), lambda number: number % 2 == 1
        )
        if not (settings.get("rope_scaling") or settings.get("rope_parameters")):
            return super()._attention_keys({**settings, "rope_scaling": _YARN}, layers) | windows
        return super()._attention_keys(settings, layers) | windows

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        settings = super().write_config(config) | write_windows(config)
        return settings | {"rope_scaling": settings["rope_scaling"] or {"rope_type": "default"}}

    def with_published(self, settings: Mapping[str, Any], published: Mapping[str, Any]) -> dict[str, Any]:
        merged = super().with_published(settings, published)
        if "experts_per_token" in merged:  # A run may have changed the key of which this is a copy.
            merged["experts_per_token"] = merged["num_experts_per_tok"]
        return merged

    def place(self, name: str, config: ModelConfig) -> Place:
        """The experts are stacked as [experts, inputs, outputs], and the gate's features alternate with the others."""
        if (found := expert_tensor(name)) is None:
            return super().place(name, config)
        layer, expert, matrix, kind = found
        theirs = f"model.layers.{layer}.mlp.experts.{'down' if matrix == 'output' else 'gate_up'}_proj"
        theirs += "_bias" * (kind == "bias")
        if matrix == "output":
            return Place(theirs, expert=(expert, config.experts))
        return Place(theirs, True, int(matrix == "up"), sizes=(1, 1), expert=(expert, config.experts))

    def places(self, name: str, config: ModelConfig) -> list[Place]:
        return [self.place(name, config)]
