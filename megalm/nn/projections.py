"""The two tensor-parallel linear layers of a sublayer, initialized as `model.init` says."""

from collections.abc import Mapping

import mpu
from megalm.config import ModelConfig
from megalm.nn.initializers import ZEROS, ByRole, initialize_with


def input_projection(
    config: ModelConfig, outputs: int | Mapping[str, int], bias: bool | None = None
) -> mpu.ColumnParallelLinear:
    """A linear layer from the residual stream to `outputs` features, of which each tensor rank gets a shard.

    `outputs` may name several matrices that are fused into one matmul, as in {"gate": 1024, "up": 1024}. `bias`
    defaults to `model.bias`.
    """
    bias = config.bias if bias is None else bias
    size, parts = (outputs, None) if isinstance(outputs, int) else (sum(outputs.values()), outputs)
    linear = mpu.ColumnParallelLinear(config.hidden, size, bias, gather_output=False, parts=parts)
    return initialize_with(linear, weight=ByRole("input"), bias=ZEROS, **{"query.weight": ByRole("query")})


def output_projection(config: ModelConfig, inputs: int, bias: bool | None = None) -> mpu.RowParallelLinear:
    """A linear layer from `inputs` sharded features back to the residual stream. It all-reduces its result."""
    bias = config.bias if bias is None else bias
    linear = mpu.RowParallelLinear(inputs, config.hidden, bias, input_is_parallel=True)
    return initialize_with(linear, weight=ByRole("output"), bias=ZEROS)
