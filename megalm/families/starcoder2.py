"""StarCoder2: GPT-2's LayerNorm, GELU and biases, with RoPE, GQA and a sliding window."""

from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import ACTIVATIONS
from megalm.families.llama import Llama, llama_keys


@register("family", "starcoder2")
class Starcoder2(Llama):
    model_type = "starcoder2"
    architecture = "Starcoder2ForCausalLM"
    defaults = {"positions": "rotary", "rotary_base": 1e6, "sliding_window": 4096, "dropout": 0.0}
    keys = {
        **llama_keys(
            without=("bias", "attention_bias"),
            layers=30,
            hidden=3072,
            heads=24,
            kv_heads=2,
            ffn_hidden=12288,
            vocab_size=49152,
            max_positions=4096,
            tie_embeddings=True,
        ),
        "norm_eps": ("norm_epsilon", 1e-5),
        "sliding_window": ("sliding_window", None),
        "dropout": ("residual_dropout", 0.0),
    }
    activation_key = ("hidden_act", "gelu_pytorch_tanh")
    activations = {"gelu_pytorch_tanh": "gelu_tanh", **ACTIVATIONS}
    # Without use_bias, the norms would still have biases, and megalm has one key for both.
    fixed = {**Llama.fixed, "use_bias": True, "mlp_type": "default", "norm_type": "layer_norm"}
    idle = ("embedding_dropout",)  # megalm has one probability for the embeddings and the residuals.
    names = {**Llama.names, "feed_forward.up": "mlp.c_fc", "feed_forward.output": "mlp.c_proj"}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | {"embedding_dropout": config.hidden_dropout_p}
