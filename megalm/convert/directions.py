"""The settings that make transformers translate with an exported encoder-decoder as `megalm translate` does."""

from pathlib import Path
from typing import Any

from data_utils.seq2seq import TokenLayout
from megalm.config import ModelConfig, Search
from megalm.convert.published import Usage
from megalm.runtime.files import read_json, write_json

# The fields of `Search`, by their names in transformers' generation config. The lengths need a conversion.
SEARCH_KEYS = {
    "num_beams": "beam",
    "length_penalty": "length_penalty",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "encoder_no_repeat_ngram_size": "no_source_ngram",
    "early_stopping": "early_stopping",
}
# The keys of a generation config that the `translate` section and the token layout decide.
_REPLACED_BY_A_RUN = {
    *SEARCH_KEYS,
    "num_return_sequences",
    *("min_length", "min_new_tokens", "megalm_min_length"),
    *("max_length", "max_new_tokens", "megalm_max_length"),
    *("decoder_start_token_id", "forced_bos_token_id", "eos_token_id", "pad_token_id"),
}


def decoder_prompt(layout: TokenLayout, usage: Usage, target: str | None) -> list[int]:
    """Return the decoder's first tokens. A published BART gets its <s> only if its generation config forces it."""
    published = not (layout.has_tags or usage.direction)
    prompt = layout.prompt(target)
    return prompt[:1] if published and usage.generation.get("forced_bos_token_id") is None else prompt


def lasting_generation(usage: Usage) -> dict[str, Any]:
    """Return the generation config to export: the published one, with a run's own beam search settings over it."""
    published = usage.published_generation.items()
    return {key: value for key, value in published if key not in _REPLACED_BY_A_RUN} | usage.generation


def search_settings(config: ModelConfig, usage: Usage, layout: TokenLayout) -> dict[str, Any]:
    """Return an encoder-decoder's generation config. Its lengths are absolute, as transformers has no others."""
    search, tokenizer = Search(), layout.tokenizer
    settings: dict[str, Any] = {
        "num_beams": search.beam,
        "early_stopping": search.early_stopping,
        "min_length": 0,
        "max_length": config.max_positions,
        "eos_token_id": layout.end_id,
        "pad_token_id": tokenizer.pad_id,
    }
    settings |= lasting_generation(usage)
    if settings["num_beams"] == 1:  # transformers refuses to save these without a beam search.
        for key in ("early_stopping", "length_penalty"):
            settings.pop(key, None)
    if isinstance(settings["max_length"], int):
        settings["max_length"] = min(settings["max_length"], config.max_positions or 0)
    if usage.direction or not layout.has_tags:
        start, *forced = decoder_prompt(layout, usage, usage.direction and usage.direction[1])
        settings |= {"decoder_start_token_id": start, "forced_bos_token_id": forced[0] if forced else None}
    return settings


def frame_sources(folder: Path, usage: Usage, layout: TokenLayout, config: ModelConfig) -> None:
    """Make the tokenizer in `folder` add the token layout's special tokens around each source text."""
    positions = config.max_positions
    published_limit = usage.tokenizer_config.get("model_max_length")
    is_lower = isinstance(published_limit, int) and published_limit < (positions or 0)
    stated: dict[str, Any] = {"model_max_length": published_limit if is_lower else positions}
    # mBART's classes know only their own language codes, and only unigram models.
    if usage.tokenizer_class and config.token_layout != "mbart" and layout.tokenizer.model == "Unigram":
        stated |= dict(
            zip(("src_lang", "tgt_lang"), usage.direction or (), strict=False),
            tokenizer_class=usage.tokenizer_class,
        )
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | stated)
    if (layout.has_tags and not usage.direction) or not (path := folder / "tokenizer.json").exists():
        return
    spelling = {number: token for token, number in layout.tokenizer.vocab.items()}
    before, after = layout.source_frame(usage.direction and usage.direction[0])

    def template(*texts: str) -> list[Any]:
        marks = [
            [{"SpecialToken": {"id": spelling[n], "type_id": 0}} for n in ids] for ids in (before, after)
        ]
        return [*marks[0], *({"Sequence": {"id": text, "type_id": 0}} for text in texts), *marks[1]]

    tokens = {spelling[n]: {"id": spelling[n], "ids": [n], "tokens": [spelling[n]]} for n in before + after}
    frame = {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A", "B"),
        "special_tokens": tokens,
    }
    write_json(path, read_json(path) | {"post_processor": frame})
