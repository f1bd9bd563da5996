"""FlexOlmo: OLMo 2 with a few large experts."""

from megalm.config.registry import register
from megalm.families.llama import llama_keys
from megalm.families.olmo2 import Olmo2
from megalm.families.sparse import SparseLlama


@register("family", "flex_olmo")
class FlexOlmo(SparseLlama):
    model_type = "flex_olmo"
    architecture = "FlexOlmoForCausalLM"
    defaults = {**Olmo2.defaults, "experts": 7, "top_k": 5, "expert_hidden": 11008, "normalize_top_k": False}
    keys = {
        **llama_keys(without=("bias", "ffn_hidden"), vocab_size=100352, max_positions=4096),
        "experts": ("num_experts", 7),
        "expert_hidden": ("intermediate_size", 11008),
        "top_k": ("num_experts_per_tok", 5),
        "normalize_top_k": ("norm_topk_prob", False),
    }
    rope_theta = 500000.0
    names = {**SparseLlama.names, **Olmo2.names}
