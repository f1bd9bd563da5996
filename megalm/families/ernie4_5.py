"""ERNIE 4.5: Llama with interleaved RoPE and a tied head."""

from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys


@register("family", "ernie4_5")
class Ernie45(Llama):
    model_type = "ernie4_5"
    architecture = "Ernie4_5ForCausalLM"
    defaults = {**Llama.defaults, "rotary_interleaved": True, "rotary_base": 500000.0, "tie_embeddings": True}
    keys = {
        **llama_keys(
            without=("attention_bias", "attention_dropout"),
            layers=18,
            hidden=1024,
            heads=16,
            kv_heads=2,
            head_size=128,
            ffn_hidden=3072,
            vocab_size=103424,
            max_positions=131072,
            norm_eps=1e-5,
            tie_embeddings=True,
        ),
        "bias": ("use_bias", False),
    }
    rope_theta = 500000.0
