"""Mixtral: Mistral with eight experts in each layer, of which each token uses two."""

from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys
from megalm.families.sparse import SparseLlama


@register("family", "mixtral")
class Mixtral(SparseLlama):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    defaults = {**Llama.defaults, "experts": 8, "rotary_base": 1e6}
    keys = {
        **llama_keys(
            without=("bias", "attention_bias", "ffn_hidden"), kv_heads=8, max_positions=131072, norm_eps=1e-5
        ),
        "sliding_window": ("sliding_window", None),
        "experts": ("num_local_experts", 8),
        "expert_hidden": ("intermediate_size", 14336),
        "top_k": ("num_experts_per_tok", 2),
    }
    rope_theta = 1e6
    expert_module = "block_sparse_moe"
    expert_matrices = {"gate": "w1", "up": "w3", "output": "w2"}
    names = {**SparseLlama.names, "feed_forward.router": "block_sparse_moe.gate"}
