"""GPT-2, whose values are the config's defaults. transformers stores its matrices transposed, and QKV fused."""

from collections.abc import Mapping
from typing import Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import ACTIVATIONS, TransformersFamily, our_choice, their_choice
from megalm.families.place import Place

_FUSED = ("attention.query", "attention.key", "attention.value")


@register("family", "gpt2")
class GPT2(TransformersFamily):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    prefix = "transformer."
    leftovers = r".*\.attn\.(masked_)?bias"
    ties = {"lm_head.weight": "transformer.wte.weight"}
    special_tokens = {"bos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"}
    keeps_unknown_fields = True
    keys = {
        "layers": ("n_layer", 12),
        "hidden": ("n_embd", 768),
        "heads": ("n_head", 12),
        "ffn_hidden": ("n_inner", None),
        "vocab_size": ("vocab_size", 50257),
        "max_positions": ("n_positions", 1024),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
    }
    fixed = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    idle = (
        *("n_ctx", "reorder_and_upcast_attn"),  # A copy of n_positions, and a choice of precision.
        *("summary_type", "summary_use_proj", "summary_activation"),  # These describe a classifier's head.
        *("summary_proj_to_labels", "summary_first_dropout"),
    )
    names = {
        "embedding.tokens": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "embedding.head": "lm_head",
        "final_norm": "transformer.ln_f",
        "blocks": "transformer.h",
        "attention_norm": "ln_1",
        "feed_forward_norm": "ln_2",
        **dict.fromkeys(_FUSED, "attn.c_attn"),
        "attention.output": "attn.c_proj",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.output": "mlp.c_proj",
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        activation = our_choice(settings, "activation_function", "gelu_new", ACTIVATIONS)
        return {**super()._our_keys(settings), "arch": "gpt2", "activation": activation}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        activation = their_choice(config.activation, ACTIVATIONS)
        return {
            **super().write_config(config),
            "activation_function": activation,
            "embd_pdrop": config.hidden_dropout_p,
        }

    def with_published(self, settings: Mapping[str, Any], published: Mapping[str, Any]) -> dict[str, Any]:
        """megalm has one rate for the embeddings and the residuals. An embd_pdrop that was equal stays equal."""
        merged = super().with_published(settings, published)
        if published.get("model_type") == self.model_type:
            embedding, residual = (published.get(key, 0.1) for key in ("embd_pdrop", "resid_pdrop"))
            merged["embd_pdrop"] = merged["resid_pdrop"] if embedding == residual else embedding
        return merged

    def place(self, name: str, config: ModelConfig) -> Place:
        theirs = self.renamed(name, config)
        parts = [number for number, part in enumerate(_FUSED) if part in name]
        return Place(theirs, ".c_" in theirs, sum(parts), len(_FUSED) if parts else 1)
