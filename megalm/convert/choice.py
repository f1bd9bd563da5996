"""Choosing the family of transformers as which a model is exported."""

from pathlib import Path
from typing import Any, NamedTuple

from megalm.config import ModelConfig
from megalm.convert.folder import CONFIG, transformers_families
from megalm.convert.merge import merged_config
from megalm.convert.stored import summarize_model
from megalm.families import Family, TransformersFamily
from megalm.runtime.errors import UserError

# The order among families that can express the same model. More programs can run these, and all others follow.
_PREFERRED = (
    *(
        "gpt2",
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gpt_neox",
        "gemma3_text",
        "olmo2",
        "ministral",
        "smollm3",
    ),
    *("mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "qwen3_next"),
)


class Choice(NamedTuple):
    """A family, with the settings that it cannot express, and the number of kinds of bias that it adds as zeros."""

    family: Family
    lost: list[str]
    added_biases: int

    def why_not(self) -> str:
        return f"{', '.join(self.lost)}, which transformers' {self.family.model_type} cannot express"


def nearest_family(config: ModelConfig) -> Choice:
    """The family that loses the fewest settings. Among equals, the model's own comes first."""
    if config.is_wrapped:
        return Choice(config.family, [], 0)
    config = merged_config(config).model_copy(update={"mtp_layers": 0})  # They serve only the training.
    families = [
        family for family in transformers_families().values() if family.has_encoder == config.has_encoder
    ]
    choices = []
    order = [config.arch, *_PREFERRED, *(family.model_type for family in families)]
    for family in sorted(families, key=lambda family: order.index(family.model_type)):
        choices.append(choice := _try(family, config))
        if not choice.lost and (family.model_type == config.arch or not choice.added_biases):
            return choice
    return min(choices, key=lambda choice: (len(choice.lost), 0 if choice.lost else choice.added_biases))


def describe_export(config: ModelConfig) -> str:
    """Say which family the model will export as, or which keys prevent that. A job logs this at its start."""
    choice = nearest_family(config)
    if choice.lost:
        return f"The model will export only in megalm's own format, since it has {choice.why_not()}."
    without = ", without its layers for multi-token prediction" if config.mtp_layers else ""
    return f"The model will export as transformers' {choice.family.model_type}{without}."


def _biases(config: ModelConfig) -> dict[str, bool]:
    attention = {"attention_bias": config.has_attention_bias, "qkv_bias": config.has_qkv_bias}
    return {"bias": config.bias, **attention, "output_bias": config.output_bias}


def _try(family: TransformersFamily, config: ModelConfig) -> Choice:
    """Write the family's config.json and read it back, to see what is left of the model."""
    ours = config.shape()
    try:
        written = family.read_config(family.write_config(config), Path(CONFIG))
    except UserError:  # Such as a head size that the family derives from sizes that do not divide.
        return Choice(family, [f"model.{key}={value}" for key, value in summarize_model(config).items()], 0)
    kept: dict[str, Any] = written.shape()
    had, has = _biases(config), _biases(written)
    lost = {key: value for key, value in ours.items() if kept[key] != value and key not in had}
    if ours["ffn_hidden"] is None:  # Every layer has experts, so the keys for those say what is lost.
        lost.pop("ffn_hidden", None)
    missing = [key for key in had if had[key] and not has[key]]
    lost |= {key: True for key in missing if getattr(config, key) or key == missing[0]}
    if type(config.family).layer is type(family).layer:  # Then the families differ only in their defaults.
        lost.pop("arch", None)
    settings = [f"model.{key}={value}" for key, value in lost.items()]
    return Choice(family, settings, sum(has[key] and not had[key] for key in had))
