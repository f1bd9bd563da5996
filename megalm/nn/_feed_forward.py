"""The feed-forward sublayer. Each rank of a tensor group computes a share of its inner features."""

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = mpu.ColumnParallelLinear(config.hidden, config.ffn_size, config.bias, gather_output=False)
        self.output = mpu.RowParallelLinear(
            config.ffn_size, config.hidden, config.bias, input_is_parallel=True
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.gelu(self.up(x), approximate="tanh"))
