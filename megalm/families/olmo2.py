"""OLMo 2: Llama with its norms on the sublayers' outputs, and QK-norm of all heads together."""

from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys


@register("family", "olmo2")
class Olmo2(Llama):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    defaults = {
        **Llama.defaults,
        "norm_placement": "output",
        "qk_norm": "projection",
        "norm_eps": 1e-6,
        "rotary_base": 500000.0,
    }
    keys = llama_keys(without=("bias",), vocab_size=50304, norm_eps=1e-5)
    names = {
        **Llama.names,
        "attention_norm": "post_attention_layernorm",
        "feed_forward_norm": "post_feedforward_layernorm",
    }
