"""The norms of the residual stream and of the heads."""

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.hidden, config.norm_eps)
    return mpu.LayerNorm(config.hidden, config.norm_eps, bias=config.bias)


def final_norm(config: ModelConfig) -> nn.Module:
    return nn.Identity() if config.post_norm else make_norm(config)


class HeadNorm(nn.RMSNorm):
    """One weight serves all heads, so each tensor rank has only a part of its gradient."""

    def forward(self, x: Tensor) -> Tensor:
        weight = mpu.copy_to_model_parallel_region(self.weight).float()
        return F.rms_norm(x.float(), self.normalized_shape, weight, self.eps).to(x.dtype)
