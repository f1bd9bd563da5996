"""Qwen3: Llama with QK-norm of each head. Its config.json describes sliding windows as Qwen2's does."""

from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys
from megalm.families.qwen2 import Qwen2


@register("family", "qwen3")
class Qwen3(Qwen2):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    defaults = {**Llama.defaults, "qk_norm": True, "norm_eps": 1e-6, "rotary_base": 1e6}
    keys = llama_keys(
        without=("bias",),
        kv_heads=32,
        head_size=128,
        ffn_hidden=22016,
        vocab_size=151936,
        max_positions=32768,
    )
