"""GLM-4: Llama with biases on the queries, keys and values, and interleaved RoPE on half of each head.

The 0414 models, whose model_type is glm4, have norms on both sides of each sublayer.
"""

from megalm.config.registry import register
from megalm.families.fused import FusedLlama
from megalm.families.llama import Llama, llama_keys


@register("family", "glm")
class Glm(FusedLlama):
    model_type = "glm"
    architecture = "GlmForCausalLM"
    defaults = {**Llama.defaults, "qkv_bias": True, "rotary_fraction": 0.5, "rotary_interleaved": True}
    keys = {
        **llama_keys(
            without=("bias", "attention_bias"),
            layers=40,
            kv_heads=2,
            head_size=128,
            ffn_hidden=13696,
            vocab_size=151552,
            max_positions=131072,
            norm_eps=1.5625e-7,
        ),
        "qkv_bias": ("attention_bias", True),
    }
    partial_rotary_factor = 0.5
    fixed = {}


@register("family", "glm4")
class Glm4(Glm):
    model_type = "glm4"
    architecture = "Glm4ForCausalLM"
    defaults = {**Glm.defaults, "norm_placement": "both"}
    names = {
        **Glm.names,
        "attention_output_norm": "post_self_attn_layernorm",
        "feed_forward_output_norm": "post_mlp_layernorm",
    }
