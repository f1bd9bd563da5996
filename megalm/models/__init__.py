"""Whole models: an embedding, a flat list of blocks and a head."""

from megalm.models.base import Transformer
from megalm.models.compile import compile_blocks
from megalm.models.decoder import Decoder, GPT2Model, up_to_the_last
from megalm.models.encoder_decoder import EncoderDecoder, model_class, outline
from megalm.models.layout import lay_out, layers_using, parameters_on_stretches, pipeline_ranks

__all__ = [
    "Decoder",
    "EncoderDecoder",
    "GPT2Model",
    "Transformer",
    "compile_blocks",
    "lay_out",
    "layers_using",
    "model_class",
    "outline",
    "parameters_on_stretches",
    "pipeline_ranks",
    "up_to_the_last",
]
