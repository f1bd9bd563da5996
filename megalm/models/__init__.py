"""Whole models: an embedding, a list of blocks and an output head."""

from megalm.models.base import Transformer
from megalm.models.compile import compile_blocks
from megalm.models.decoder import Decoder, GPT2Model, not_padding
from megalm.models.encoder_decoder import EncoderDecoder, model_class, outline
from megalm.models.hooks import Converter, StackHook, active_converters
from megalm.models.layout import lay_out, layers_by_parameter, pipeline_ranks, sequence_parallel_parameters
from megalm.models.specs import layer_specs
from megalm.models.stack import Stack
from megalm.models.stages import pipeline_stages
