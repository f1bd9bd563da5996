"""Finding the fields of a published config.json that megalm does not understand."""

from collections.abc import Iterator, Mapping
from typing import Any

# Models from before generation_config.json have these in their config.json, beside the token ids.
GENERATION_KEYS_OF_OLDER_CONFIGS = {
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "typical_p"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "early_stopping", "length_penalty"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_return_sequences"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "exponential_decay_length_penalty"),
    "remove_invalid_values",
}
# Keys that describe the source's files or the machine that saved them. They would be false of an export.
KEYS_ABOUT_THE_SOURCE = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
    *("attn_implementation", "name_or_path", "is_local", "local_files_only", "fast_tokenizer_files"),
    *("_attn_implementation", "_name_or_path", "_commit_hash", "_from_model_config", "quantization_config"),
    "return_dict",  # With false, transformers 5 cannot run the model.
    # An import leaves out the layers for multi-token prediction.
    *("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    *("use_mtp", "num_mtp_modules", "mtp_transformer_layers"),
}
# These change neither the weights nor what a language model computes.
_IDLE = {
    *GENERATION_KEYS_OF_OLDER_CONFIGS,
    *KEYS_ABOUT_THE_SOURCE,
    *("model_type", "initializer_range", "use_cache", "cache_implementation", "pretraining_tp", "is_decoder"),
    *("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout", "task_specific_params"),
    *("output_attentions", "output_hidden_states", "gradient_checkpointing", "chunk_size_feed_forward"),
    *("tokenizer_class", "finetuning_task", "prefix", "output_past"),
    *("is_llama_config", "transformers.js_config", "unsloth_fixed"),
}
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_BY_LAYER_TYPE = ("full_attention", "sliding_attention")
_ROPE_FIELDS = {
    *(
        "rope_type",
        "type",
        "rope_theta",
        "partial_rotary_factor",
        "factor",
        "original_max_position_embeddings",
    ),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "attention_factor", "truncate"),
    *("mscale", "mscale_all_dim", "mrope_section", "mrope_interleaved"),
}


class WatchedSettings(dict[str, Any]):
    """The settings of a config.json, which remember the keys that `get` was asked for."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.asked_for: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked_for.add(key)
        return super().get(key, default)


def is_idle(key: str, value: Any) -> bool:
    """Whether a field cannot change the model, whatever its family. One that is null, false or 0 is switched off."""
    return (
        key in _IDLE
        or key.startswith(("_", "megalm_"))
        or key.endswith(("_token_id", "_token_ids", "_version"))
        or not value
    )


def unknown_rope_fields(settings: Mapping[str, Any]) -> list[str]:
    """The dotted names of the fields inside RoPE's settings that no family reads."""

    def unknown(path: str, section: Any) -> Iterator[str]:
        for key, value in section.items() if isinstance(section, dict) else ():
            if key in _ROPE_BY_LAYER_TYPE:
                yield from unknown(f"{path}.{key}", value)
            elif key not in _ROPE_FIELDS and value:
                yield f"{path}.{key}"

    return [name for key in _ROPE_SECTIONS for name in unknown(key, settings.get(key))]
