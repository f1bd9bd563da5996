"""Whole models: an embedding, a flat list of blocks and a head."""

from megalm.models._base import Transformer
from megalm.models._decoder import Decoder, GPT2Model, up_to_the_last
from megalm.models._encoder_decoder import EncoderDecoder, model_class

__all__ = ["Decoder", "EncoderDecoder", "GPT2Model", "Transformer", "model_class", "up_to_the_last"]
