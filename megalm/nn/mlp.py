"""The dense feed-forward layer, and the activation functions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.config import ModelConfig
from megalm.nn.block import LayerSpec
from megalm.nn.context import LayerContext
from megalm.nn.dropout import RngStream, hidden_dropout
from megalm.nn.projections import input_projection, output_projection
from megalm.nn.sublayer import Sublayer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "tanh": torch.tanh,
    "identity": lambda x: x,
}
_GATE_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu_tanh"}
_GELU_SLOPE = 1.702  # With it, x * sigmoid(slope * x) is close to GELU.


def activate(x: Tensor, config: ModelConfig) -> Tensor:
    """Apply `model.activation`. For a gated one, the first half of the last axis is the gate."""
    if not config.gated:
        return ACTIVATIONS[config.activation](x)
    gate, up = x.chunk(2, -1)
    if config.activation == "clamped_swiglu":
        gate, up = gate.clamp(max=config.swiglu_limit), up.clamp(-config.swiglu_limit, config.swiglu_limit)
        return gate * (gate * _GELU_SLOPE).sigmoid() * (up + 1)
    return ACTIVATIONS[_GATE_ACTIVATIONS[config.activation]](gate) * up


class MLP(Sublayer):
    """The dense feed-forward layer, plain or gated. Each tensor rank computes a shard of its inner features."""

    takes_sequence_shards = True

    def __init__(self, config: ModelConfig, spec: LayerSpec, inner_size: int | None = None) -> None:
        super().__init__()
        self.config, inner_size = config, inner_size or config.ffn_size
        self.dropout_p = config.activation_dropout_p
        matrices = ("gate", "up") if config.gated else ("up",)
        self.up = input_projection(config, dict.fromkeys(matrices, inner_size))
        self.output = output_projection(config, inner_size)

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        return self.finish(self.up(x, sequence_parallel=ctx.sharding.tensor > 1), ctx)

    def finish(self, up: Tensor, ctx: LayerContext) -> Tensor:
        """The activation and the output projection, given the result of `self.up`."""
        return self.recomputed(lambda up: self._activate_and_project(up, ctx), up)

    def _activate_and_project(self, up: Tensor, ctx: LayerContext) -> Tensor:
        inner = self._before_output(activate(up, self.config), ctx)
        inner = hidden_dropout(
            inner, self.dropout_p, ctx.keys, RngStream.ACTIVATION, ctx.sharding.context_rank, split=True
        )
        return self.output(inner, sequence_parallel=ctx.sharding.tensor > 1)
