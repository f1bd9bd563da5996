"""GPT-NeoX and Pythia: parallel residuals and partial RoPE. transformers stores QKV fused, head by head."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import ACTIVATIONS, TransformersFamily, our_choice, their_choice
from megalm.families.place import Place
from megalm.families.rope import read_rope, write_scaling

_FUSED = ("attention.query", "attention.key", "attention.value")


@register("family", "gpt_neox")
class GPTNeoX(TransformersFamily):
    model_type = "gpt_neox"
    architecture = "GPTNeoXForCausalLM"
    defaults = {
        "positions": "rotary",
        "rotary_fraction": 0.25,
        "parallel_residual": True,
        "activation": "gelu",
        "tie_embeddings": False,
        "dropout": 0.0,
    }
    prefix = "gpt_neox."
    leftovers = r".*\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)"
    ties = {"embed_out.weight": "gpt_neox.embed_in.weight"}
    keys = {
        "layers": ("num_hidden_layers", 44),
        "hidden": ("hidden_size", 6144),
        "heads": ("num_attention_heads", 64),
        "ffn_hidden": ("intermediate_size", 24576),
        "vocab_size": ("vocab_size", 50432),
        "max_positions": ("max_position_embeddings", 2048),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "parallel_residual": ("use_parallel_residual", True),
        "attention_bias": ("attention_bias", True),
        "tie_embeddings": ("tie_word_embeddings", False),
        "dropout": ("hidden_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
    }
    names = {
        "embedding.tokens": "gpt_neox.embed_in",
        "embedding.head": "embed_out",
        "final_norm": "gpt_neox.final_layer_norm",
        "blocks": "gpt_neox.layers",
        "attention_norm": "input_layernorm",
        "feed_forward_norm": "post_attention_layernorm",
        **{f"{part}.": "attention.query_key_value." for part in _FUSED},
        "attention.output": "attention.dense",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.output": "mlp.dense_4h_to_h",
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        rope = read_rope(settings, settings.get("rotary_emb_base", 10000.0), settings.get("rotary_pct", 0.25))
        activation = our_choice(settings, "hidden_act", "gelu", ACTIVATIONS)
        return {**super()._our_keys(settings), **rope, "arch": self.model_type, "activation": activation}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return {
            **super().write_config(config),
            "hidden_act": their_choice(config.activation, ACTIVATIONS),
            "rotary_emb_base": config.rotary_base,
            "rotary_pct": config.rotary_fraction,
            "rope_scaling": write_scaling(config),
        }

    def place(self, name: str, config: ModelConfig) -> Place:
        theirs = self.renamed(name, config)
        for number, part in enumerate(_FUSED):
            if f"{part}." in name:
                return Place(theirs, part=number, sizes=(config.head_width,) * len(_FUSED))
        return Place(theirs)
