"""Gemma and CodeGemma: Llama with zero-centered RMSNorms, GeGLU, and scaled and tied embeddings."""

from typing import ClassVar

from megalm.config.registry import register
from megalm.families.llama import Llama, llama_keys


@register("family", "gemma")
class Gemma(Llama):
    model_type = "gemma"
    architecture = "GemmaForCausalLM"
    defaults = {
        **Llama.defaults,
        "norm": "rms_zero_centered",
        "norm_eps": 1e-6,
        "activation": "geglu",
        "scale_embedding": True,
        "tie_embeddings": True,
    }
    keys = llama_keys(
        without=("bias",),
        layers=28,
        hidden=3072,
        heads=16,
        kv_heads=16,
        head_size=256,
        ffn_hidden=24576,
        vocab_size=256000,
        max_positions=8192,
        tie_embeddings=True,
    )
    activation_key = ("hidden_act", "gelu_pytorch_tanh")
    activations = {
        **Llama.activations,
        "gelu": "geglu",
    }  # The published files mean the tanh approximation by it.
    fixed = {**Llama.fixed, "use_bidirectional_attention": False}
    idle: ClassVar[tuple[str, ...]] = ("hidden_activation",)  # A copy of hidden_act.
