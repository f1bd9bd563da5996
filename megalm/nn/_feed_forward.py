"""The feed-forward sublayer. Each rank of a tensor group computes a share of its inner features."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._cache import LayerCache
from megalm.nn._dropout import Site, hidden_dropout
from megalm.nn._view import View

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
_GATES = {"swiglu": "silu", "geglu": "gelu_tanh"}


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = _GATES.get(config.activation, config.activation)
        self.gated = config.gated
        self.rate = config.activation_rate
        parts = dict.fromkeys(("gate", "up") if self.gated else ("up",), config.ffn_size)
        self.up = mpu.ColumnParallelLinear(
            config.hidden, sum(parts.values()), config.bias, gather_output=False, parts=parts
        )
        self.output = mpu.RowParallelLinear(
            config.ffn_size, config.hidden, config.bias, input_is_parallel=True
        )

    def forward(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None = None) -> Tensor:
        x, activation = self.up(x), _ACTIVATIONS[self.activation]
        if self.gated:
            gate, x = x.chunk(2, -1)
        x = activation(gate) * x if self.gated else activation(x)
        return self.output(hidden_dropout(x, self.rate, keys, Site.ACTIVATION, split=True))
