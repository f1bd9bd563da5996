"""The norms of the residual stream, and the two kinds of QK-norm."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.initializers import ONES, ZEROS, initialize_with
from mpu.layers import even_spans
from mpu.shards import ShardedModule


class ZeroCenteredRMSNorm(nn.Module):
    """Gemma's RMSNorm, which multiplies by 1 + weight. That sum is taken in fp32, since bf16 would round it."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.zeros(width))
        initialize_with(self, weight=ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).to(x.dtype)


NORMS: dict[str, Callable[[ModelConfig], nn.Module]] = {
    "layer": lambda config: mpu.LayerNorm(config.hidden, config.norm_eps, bias=config.bias),
    "rms": lambda config: nn.RMSNorm(config.hidden, config.norm_eps),
    "rms_zero_centered": lambda config: ZeroCenteredRMSNorm(config.hidden, config.norm_eps),
}


def norm_class(config: ModelConfig) -> Callable[[ModelConfig], nn.Module]:
    """What builds the norms that `model.norm` names."""
    return NORMS.get(config.norm) or config.registered_part("norm")


class HeadNorm(nn.Module):
    """QK-norm of each head. One weight serves all heads, so its gradient is all-reduced over the tensor ranks."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.eps, self.is_zero_centered = config.norm_eps, config.norm == "rms_zero_centered"
        self.weight = nn.Parameter(torch.full((config.head_width,), float(not self.is_zero_centered)))
        initialize_with(self, weight=ZEROS if self.is_zero_centered else ONES)

    def forward(self, x: Tensor) -> Tensor:
        weight = mpu.copy_to_model_parallel_region(self.weight).float()
        gain = 1 + weight if self.is_zero_centered else weight
        return F.rms_norm(x.float(), x.shape[-1:], gain, self.eps).to(x.dtype)


class ProjectionNorm(ShardedModule):
    """QK-norm of all heads together. Each tensor rank has some of the heads, so the sums of squares are all-reduced.

    `widths` names the norms of a fused projection's first parts, such as {"query_norm": 4096, "key_norm": 1024}.
    They are saved under those names.
    """

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, widths: Mapping[str, int]) -> None:
        super().__init__()
        self.eps, self.is_zero_centered = config.norm_eps, config.norm == "rms_zero_centered"
        spans = [span for name, width in widths.items() for span in even_spans(width, part=name)]
        self._widths, self._local_widths = list(widths.values()), [span.size for span in spans]
        self._add_shard("weight", (sum(self._local_widths),), 0, spans)
        nn.init.constant_(self.weight, float(not self.is_zero_centered))
        initialize_with(self, weight=ZEROS if self.is_zero_centered else ONES)

    def forward(self, projected: Tensor) -> Tensor:
        """Normalize the first parts of `projected` [batch, seq, local features]. Any values after them stay."""
        *parts, values = projected.split(
            [*self._local_widths, projected.shape[-1] - sum(self._local_widths)], -1
        )
        squares = torch.cat([part.float().square().sum(-1, keepdim=True) for part in parts], -1)
        # Each rank applies the sums to other heads, so their gradient is all-reduced too.
        squares = mpu.copy_to_model_parallel_region(mpu.reduce_from_model_parallel_region(squares))
        gains = (self.weight.float() + self.is_zero_centered).split(self._local_widths)
        normalized = [
            (part * (total / width + self.eps).rsqrt() * gain).to(projected.dtype)
            for part, total, width, gain in zip(parts, squares.split(1, -1), self._widths, gains, strict=True)
        ]
        return torch.cat([*normalized, values], -1)
