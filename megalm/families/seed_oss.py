"""Seed-OSS: Llama with biases on the queries, keys and values, and a separate key for the output's bias."""

from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys


@register("family", "seed_oss")
class SeedOss(Llama):
    model_type = "seed_oss"
    architecture = "SeedOssForCausalLM"
    defaults = {**Llama.defaults, "qkv_bias": True, "norm_eps": 1e-6, "rotary_base": 1e7}
    keys = {
        **llama_keys(
            layers=64,
            heads=80,
            kv_heads=8,
            head_size=128,
            ffn_hidden=27648,
            vocab_size=155136,
            max_positions=524288,
            attention_dropout=0.1,
        ),
        "qkv_bias": ("attention_bias", True),
        "attention_bias": ("attention_out_bias", False),
        "dropout": ("residual_dropout", 0.1),
    }
