"""The text model of Qwen3.5 MoE: Qwen3.5's attention, with Qwen3-Next's experts."""

from megalm.config.registry import register
from megalm.families.hybrid import HYBRID_KEYS
from megalm.families.llama import llama_keys
from megalm.families.qwen3_5 import Qwen35
from megalm.families.qwen3_next import Qwen3Next
from megalm.families.sparse import QwenMoE


@register("family", "qwen3_5_moe_text")
class Qwen35MoE(Qwen35, QwenMoE):
    model_type = "qwen3_5_moe_text"
    multimodal = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForCausalLM"
    defaults = {**Qwen3Next.defaults, "experts": 256, "top_k": 8}
    keys = {
        **llama_keys(
            without=("bias", "ffn_hidden"),
            layers=40,
            hidden=2048,
            heads=16,
            kv_heads=2,
            head_size=256,
            vocab_size=248320,
            max_positions=32768,
        ),
        **HYBRID_KEYS,
        "experts": ("num_experts", 256),
        "expert_hidden": ("moe_intermediate_size", 512),
        "shared_expert_hidden": ("shared_expert_intermediate_size", 512),
        "top_k": ("num_experts_per_tok", 8),
    }
    fixed = {**Qwen35.fixed, "norm_topk_prob": True}
    idle = (*Qwen35.idle, *QwenMoE.idle)
