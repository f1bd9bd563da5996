"""The model families, one file each: the defaults of `model.arch`, and what transformers calls its keys and tensors.

A config takes its defaults from here before torch is imported, so this package imports torch only for type checking.
"""

from megalm.families import (
    bart,
    deepseek_v3,
    gemma3,
    gpt2,
    gpt_neox,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smollm3,
    t5_decoder,
    transformer_xl,
    wrapped,
)
from megalm.families.base import Family, TransformersFamily
