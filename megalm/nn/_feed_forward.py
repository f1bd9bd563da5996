"""The feed-forward sublayer. Each rank of a tensor group computes a share of its inner features."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig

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
        parts = dict.fromkeys(("gate", "up") if self.gated else ("up",), config.ffn_size)
        self.up = mpu.ColumnParallelLinear(
            config.hidden, sum(parts.values()), config.bias, gather_output=False, parts=parts
        )
        self.output = mpu.RowParallelLinear(
            config.ffn_size, config.hidden, config.bias, input_is_parallel=True
        )

    def forward(self, x: Tensor) -> Tensor:
        x, activation = self.up(x), _ACTIVATIONS[self.activation]
        if not self.gated:
            return self.output(activation(x))
        gate, x = x.chunk(2, -1)
        return self.output(activation(gate) * x)
