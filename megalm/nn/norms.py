"""The norms of the residual stream, and QK-norm."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig

NORMS: dict[str, Callable[[ModelConfig], nn.Module]] = {
    "layer": lambda config: mpu.LayerNorm(config.hidden, config.norm_eps, bias=config.bias),
    "rms": lambda config: nn.RMSNorm(config.hidden, config.norm_eps),
}


def norm_class(config: ModelConfig) -> Callable[[ModelConfig], nn.Module]:
    """What builds the norms that `model.norm` names."""
    return NORMS.get(config.norm) or config.registered_part("norm")


class HeadNorm(nn.RMSNorm):
    """QK-norm. One weight serves all heads, so its gradient is all-reduced over the tensor ranks."""

    def forward(self, x: Tensor) -> Tensor:
        weight = mpu.copy_to_model_parallel_region(self.weight).float()
        return F.rms_norm(x.float(), self.normalized_shape, weight, self.eps).to(x.dtype)
