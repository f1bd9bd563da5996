"""The layers of a transformer, built on mpu's tensor-parallel linear layers.

The names in `__all__` are public: docs/extending.md shows how to write a layer of your own with them.
"""

from megalm.nn.attention import SelfAttention
from megalm.nn.attention_kernels import fused_attention
from megalm.nn.block import Block, LayerSpec, OutputNormBlock, ParallelBlock, PostNormBlock, SandwichNormBlock
from megalm.nn.context import AuxOutputs, LayerContext
from megalm.nn.dropout import RngStream, hidden_dropout
from megalm.nn.masks import AttentionMask
from megalm.nn.mlp import MLP
from megalm.nn.projections import input_projection, output_projection
from megalm.nn.sublayer import Sublayer

__all__ = [
    "MLP",
    "AttentionMask",
    "AuxOutputs",
    "Block",
    "LayerContext",
    "LayerSpec",
    "OutputNormBlock",
    "ParallelBlock",
    "PostNormBlock",
    "RngStream",
    "SandwichNormBlock",
    "SelfAttention",
    "Sublayer",
    "fused_attention",
    "hidden_dropout",
    "input_projection",
    "output_projection",
]
