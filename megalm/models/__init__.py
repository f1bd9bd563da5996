"""Whole models: an embedding, a flat list of blocks and a head."""

from megalm.models._base import Transformer
from megalm.models._decoder import Decoder, GPT2Model

__all__ = ["Decoder", "GPT2Model", "Transformer"]
