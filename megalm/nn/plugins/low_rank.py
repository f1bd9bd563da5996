"""LoRA (Hu et al. 2021) and IA3 (Liu et al. 2022). Both can be merged into the weights that they change."""

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.metadata import View
from megalm.nn.sublayer import Plugin, own_share


class LoRA(Plugin):
    starts = {"up.weight": 0.0}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, rank, self.scale = config.hidden, config.lora_rank, config.lora_scale
        heads = {"query": config.heads, "key": config.kv_head_count, "value": config.kv_head_count}
        for part, count in heads.items():
            up = mpu.ColumnParallelLinear(rank, count * config.head_width, False, gather_output=False)
            self.add_module(part, _pair(nn.Linear(hidden, rank, False), up))
        down = mpu.RowParallelLinear(config.heads * config.head_width, rank, False, input_is_parallel=True)
        self.output = _pair(down, nn.Linear(rank, hidden, False))

    def after_projection(self, parts: tuple[str, ...], x: Tensor, y: Tensor) -> Tensor:
        return y + self.scale * torch.cat([getattr(self, part)(x) for part in parts], -1)


def _pair(down: nn.Module, up: nn.Module) -> nn.Module:
    pair = nn.Sequential()
    pair.down, pair.up = down, up
    return pair


class IA3(Plugin):
    ones = ("key", "value", "inner")

    def __init__(self, config: ModelConfig, attends: bool) -> None:
        super().__init__()
        self.attends = attends
        width = config.kv_head_count * config.head_width if attends else config.inner_size
        for name in ("key", "value") if attends else ("inner",):
            self.register_parameter(name, nn.Parameter(torch.ones(width)))

    def after_projection(self, parts: tuple[str, ...], x: Tensor, y: Tensor) -> Tensor:
        if "key" not in parts:
            return y
        scales = own_share(torch.stack([self.key, self.value])).flatten()  # type: ignore[list-item]
        return y * nn.functional.pad(scales, (y.shape[-1] - len(scales), 0), value=1).to(y.dtype)

    def before_output(self, inner: Tensor, view: View) -> Tensor:
        return inner if self.attends else inner * own_share(self.inner).to(inner.dtype)  # type: ignore[arg-type]
