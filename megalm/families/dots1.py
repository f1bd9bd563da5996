"""dots.llm1: Qwen3's attention, with DeepSeek-V3's experts."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.layer_types import read_windows, whole_number, write_windows
from megalm.families.llama import Llama, llama_keys
from megalm.families.sparse import DeepseekMoE, deepseek_moe_keys


@register("family", "dots1")
class Dots1(DeepseekMoE):
    model_type = "dots1"
    architecture = "Dots1ForCausalLM"
    defaults = {
        **Llama.defaults,
        "qk_norm": True,
        "rotary_base": 1e7,
        "experts": 128,
        "top_k": 6,
        "expert_hidden": 1408,
        "shared_experts": 2,
        "router_scores": "sigmoid",
        "router_scale": 2.5,
        "balance_bias": True,
    }
    keys = {
        **llama_keys(
            without=("bias",), layers=62, hidden=4608, kv_heads=32, ffn_hidden=10944, vocab_size=152064
        ),
        **deepseek_moe_keys(
            experts=None,
            expert_hidden=1408,
            top_k=None,
            shared_experts=None,
            first_dense_layers=0,
            normalize_top_k=False,
            router_scale=1.0,
            expert_groups=1,
            top_groups=1,
        ),
    }
    fixed = {**Llama.fixed, "moe_layer_freq": 1}
    # transformers' router always takes a sigmoid, and the last key is idle unless it is read below.
    idle = (*DeepseekMoE.idle, "scoring_func", "topk_method", "max_window_layers")

    def _attention_keys(self, settings: Mapping[str, Any], layers: Any) -> dict[str, Any]:
        def slides(number: int) -> bool:
            return number > whole_number("max_window_layers", settings.get("max_window_layers", 62), least=0)

        windows = read_windows(settings, layers, settings.get("sliding_window", 4096), slides)
        return super()._attention_keys(settings, layers) | windows

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | write_windows(config)
