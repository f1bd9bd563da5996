"""Transformer-XL: GPT-2's layers with relative positions, which bring a memory of earlier segments with them."""

from megalm.config.registry import register
from megalm.families.base import Family


@register("family", "transformer_xl")
class TransformerXL(Family):
    defaults = {"positions": "relative"}
