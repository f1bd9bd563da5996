"""The linear layers of a sublayer, initialized as `model.init` says, and its other sharded parameters."""

from collections.abc import Mapping

from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.initializers import ZEROS, ByRole, Initializer, initialize_with
from mpu.layers import even_spans
from mpu.shards import ShardedModule


def input_projection(
    config: ModelConfig, outputs: int | Mapping[str, int], bias: bool | None = None, inputs: int | None = None
) -> mpu.ColumnParallelLinear:
    """A linear layer from the residual stream to `outputs` features, of which each tensor rank gets a shard.

    `outputs` may name several matrices that are fused into one matmul, as in {"gate": 1024, "up": 1024}. `bias`
    defaults to `model.bias`, and `inputs` to `model.hidden`.
    """
    bias = config.bias if bias is None else bias
    size, parts = (outputs, None) if isinstance(outputs, int) else (sum(outputs.values()), outputs)
    linear = mpu.ColumnParallelLinear(inputs or config.hidden, size, bias, gather_output=False, parts=parts)
    return initialize_with(linear, weight=ByRole("input"), bias=ZEROS, **{"query.weight": ByRole("query")})


def output_projection(config: ModelConfig, inputs: int, bias: bool | None = None) -> mpu.RowParallelLinear:
    """A linear layer from `inputs` sharded features back to the residual stream. It all-reduces its result."""
    bias = config.bias if bias is None else bias
    linear = mpu.RowParallelLinear(inputs, config.hidden, bias, input_is_parallel=True)
    return initialize_with(linear, weight=ByRole("output"), bias=ZEROS)


class ReplicatedLinear(nn.Linear):
    """A small linear layer that every tensor rank holds whole."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        initialize_with(self, weight=ByRole("input"), bias=ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        return mpu.linear(x, self.weight, self.bias)


class ShardedTensor(ShardedModule):
    """A parameter whose first axis is sharded over the tensor ranks, such as one value for each head.

    Calling the module returns it. `rows` may name several tensors that are fused, as for `input_projection`.
    `trailing` are the other axes.
    """

    def __init__(
        self,
        rows: int | Mapping[str, int],
        initializer: Initializer,
        *,
        trailing: tuple[int, ...] = (),
        name: str = "weight",
    ) -> None:
        super().__init__()
        parts = [(None, rows)] if isinstance(rows, int) else rows.items()
        spans = [span for part, size in parts for span in even_spans(size, part=part)]
        self._name = name
        self._add_shard(name, (sum(span.size for span in spans), *trailing), 0, spans)
        initialize_with(self, **{name: initializer})

    def forward(self) -> Tensor:
        return getattr(self, self._name)
