"""transformers' BART and mBART. They differ in where the norms stand, and in their token layouts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import ACTIVATIONS, TransformersFamily, our_choice, their_choice
from megalm.families.place import Place
from megalm.runtime.files import read_json

if TYPE_CHECKING:
    from megalm.convert.tensor_files import TensorFiles

_DEFAULTS = {"activation": "gelu", "embedding_norm": True, "init": "normal", "max_positions": 1024}
LAYOUT = "megalm_token_layout"
_BIAS = "final_logits_bias"
_UNUSED_POSITIONS = 2


@register("family", "bart")
class Bart(TransformersFamily):
    model_type = "bart"
    has_encoder = drops_activations = True
    defaults = _DEFAULTS | {"token_layout": "bart", "post_norm": True}
    architecture = "BartForConditionalGeneration"
    prefix = "model."
    leftovers = rf".*coder\.version|{_BIAS}"
    ties = dict.fromkeys(
        ("lm_head.weight", "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"),
        "model.shared.weight",
    )
    special_tokens = {"sep_token": "</s>", "cls_token": "<s>"}
    keeps_unknown_fields = True
    keys = {
        "layers": ("decoder_layers", 12),
        "heads": ("decoder_attention_heads", 16),
        "ffn_hidden": ("decoder_ffn_dim", 4096),
        "encoder_layers": ("encoder_layers", 12),
        "encoder_heads": ("encoder_attention_heads", 16),
        "encoder_ffn_hidden": ("encoder_ffn_dim", 4096),
        "hidden": ("d_model", 1024),
        "vocab_size": ("vocab_size", 50265),
        "max_positions": ("max_position_embeddings", 1024),
        "scale_embedding": ("scale_embedding", False),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "activation_dropout": ("activation_dropout", 0.0),
        "token_layout": (LAYOUT, None),
    }
    fixed = {"tie_word_embeddings": True}
    idle = (
        *("init_std", "encoder_layerdrop", "decoder_layerdrop", "classif_dropout"),
        *("num_hidden_layers", "force_bos_token_to_be_generated"),
        # Older files have these. transformers now takes them from the model_type.
        *("normalize_before", "normalize_embedding", "add_final_layer_norm", "extra_pos_embeddings"),
    )
    names = {
        "embedding.positions": "embed_positions",
        "embedding.norm": "layernorm_embedding",
        "final_norm": "layer_norm",
        "blocks": "layers",
        "cross_attention_norm": "encoder_attn_layer_norm",
        "attention_norm": "self_attn_layer_norm",
        "feed_forward_norm": "final_layer_norm",
        "cross_attention": "encoder_attn",
        "attention": "self_attn",
        **{f"attn.{part}": f"attn.{part[0]}_proj" for part in ("query", "key", "value")},
        "attn.output": "attn.out_proj",
        "feed_forward.up": "fc1",
        "feed_forward.output": "fc2",
    }

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        activation = our_choice(settings, "activation_function", "gelu", ACTIVATIONS)
        return {
            **super()._our_keys(settings),
            "arch": self.model_type,
            "activation": activation,
            "output_bias": True,
        }

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        activation = their_choice(config.activation, ACTIVATIONS)
        return {**super().write_config(config), "activation_function": activation, "is_encoder_decoder": True}

    def refine(
        self, config: ModelConfig, settings: Mapping[str, Any], folder: Path, files: "TensorFiles"
    ) -> ModelConfig:
        """transformers never trains the output bias, so one of zeros is none."""
        changes: dict[str, Any] = {"output_bias": _BIAS in files.shapes and bool(files.read(_BIAS).any())}
        if config.arch == "mbart" and not settings.get(LAYOUT):
            kind = str(
                read_json(folder / "tokenizer_config.json").get("tokenizer_class")
                or settings.get("tokenizer_class")
            )
            # IndicBART comes with ALBERT's tokenizer, and YANMTT's own list their tags in a file.
            of_yanmtt = "Albert" in kind or (folder / "specially_added_tokens").exists()
            changes["token_layout"] = "mbart" if of_yanmtt else "mbart50" if "MBart50" in kind else "mbart25"
        return config.model_copy(update=changes)

    def place(self, name: str, config: ModelConfig) -> Place:
        if name.startswith("embedding.tokens"):
            return Place("model.shared.weight") if name.endswith("weight") else Place(_BIAS, as_row=True)
        if name == "embedding.projection.weight":  # YANMTT's name, since transformers has none.
            return Place("model.shared_proj.weight")
        place = super().place(
            f"model.{name}" if name.startswith("encoder.") else f"model.decoder.{name}", config
        )
        return replace(place, unused=_UNUSED_POSITIONS if "embed_positions" in place.name else 0)


@register("family", "mbart")
class MBart(Bart):
    model_type = "mbart"
    defaults = _DEFAULTS | {"token_layout": "mbart"}
    architecture = "MBartForConditionalGeneration"
