"""The feed-forward sublayer. Each rank of a tensor group computes a share of its inner features."""

from torch import Tensor

import mpu
from megalm.config import ModelConfig
from megalm.nn.dropout import Site, hidden_dropout
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View
from megalm.nn.sublayer import ACTIVATIONS, Sublayer

_GATES = {"swiglu": "silu", "geglu": "gelu_tanh"}


def activate(x: Tensor, activation: str) -> Tensor:
    """A gated one takes the gate and then the values along the last axis."""
    if activation not in _GATES:
        return ACTIVATIONS[activation](x)
    gate, x = x.chunk(2, -1)
    return ACTIVATIONS[_GATES[activation]](gate) * x


class FeedForward(Sublayer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.rate = config.activation_rate
        parts = dict.fromkeys(("gate", "up") if config.gated else ("up",), config.ffn_size)
        self.up = mpu.ColumnParallelLinear(
            config.hidden, sum(parts.values()), config.bias, gather_output=False, parts=parts
        )
        self.output = mpu.RowParallelLinear(
            config.ffn_size, config.hidden, config.bias, input_is_parallel=True
        )

    def _compute(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None) -> Tensor:
        stretches = view.split.tensor > 1

        def finish(up: Tensor) -> Tensor:
            inner = self._plugged(activate(up, self.activation), view)
            inner = hidden_dropout(
                inner, self.rate, keys, Site.ACTIVATION, view.split.context_rank, split=True
            )
            return self.output(inner, sequence_parallel=stretches)

        return self._redone(finish, self.up(x, sequence_parallel=stretches))
