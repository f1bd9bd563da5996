"""OLMoE: Llama with many small experts, and QK-norm of all heads together."""

from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys
from megalm.families.sparse import SparseLlama


@register("family", "olmoe")
class Olmoe(SparseLlama):
    model_type = "olmoe"
    architecture = "OlmoeForCausalLM"
    defaults = {
        **Llama.defaults,
        "qk_norm": "projection",
        "experts": 64,
        "top_k": 8,
        "expert_hidden": 1024,
        "normalize_top_k": False,
    }
    keys = {
        **llama_keys(
            without=("bias", "ffn_hidden", "head_size"),
            layers=16,
            hidden=2048,
            heads=16,
            vocab_size=50304,
            max_positions=4096,
            norm_eps=1e-5,
        ),
        "experts": ("num_experts", 64),
        "expert_hidden": ("intermediate_size", 2048),
        "top_k": ("num_experts_per_tok", 8),
        "normalize_top_k": ("norm_topk_prob", False),
    }
    fixed = {**Llama.fixed, "clip_qkv": None}
