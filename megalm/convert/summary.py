"""A model's config in a few lines, for the JSON that commands print."""

from typing import Any

from megalm.config import ModelConfig

_ALWAYS_SHOWN = ("arch", "layers", "hidden", "heads", "ffn_hidden", "vocab_size", "max_positions")


def summarize_model(config: ModelConfig) -> dict[str, Any]:
    """The main sizes, and each other key of the shape that is not what the architecture and those sizes imply."""
    shape = config.shape()
    implied = ModelConfig(**{key: shape[key] for key in _ALWAYS_SHOWN}).shape()
    return {key: value for key, value in shape.items() if key in _ALWAYS_SHOWN or value != implied[key]}
