"""An MLP with a learned polynomial activation, PolyReLU (Zhuo et al. 2025).

megalm train quickstart model.mlp=poly model.mlp_options.order=3 --import examples/poly_mlp.py
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import megalm
import mpu
from megalm.nn import LayerContext, LayerSpec, Sublayer, input_projection, output_projection


@megalm.register("mlp", "poly")
class PolyMLP(Sublayer):
    """Its activation is a1 relu(x) + a2 relu(x)^2 + ..., up to the power `order`."""

    def __init__(self, config: megalm.ModelConfig, spec: LayerSpec, order: PositiveInt = 3) -> None:
        super().__init__()
        # These two are sharded over the tensor-parallel ranks, and start as model.init says.
        self.up = input_projection(config, config.ffn_size)
        self.output = output_projection(config, config.ffn_size)
        # Every other tensor starts with the value that it is given here, and checkpoints keep it.
        self.coefficients = nn.Parameter(torch.full((order,), 1 / order))
        self.register_buffer("powers", torch.arange(1, order + 1))

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        inner = self.up(x).relu()  # [batch, seq, this rank's features]
        # Each tensor rank uses the coefficients on its own features, so their gradient must be all-reduced.
        coefficients = mpu.copy_to_model_parallel_region(self.coefficients)
        terms = inner.unsqueeze(-1) ** self.powers
        return self.output((terms * coefficients).sum(-1))
