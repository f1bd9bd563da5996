"""LoRA (Hu et al. 2021) and IA3 (Liu et al. 2022). Both can be merged into the weights that they change."""

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.models import Converter, Decoder
from megalm.nn import LayerContext
from megalm.nn.initializers import ONES, ZEROS, Normal, initialize_all_with
from megalm.nn.linear_attention import GatedDeltaNet
from megalm.nn.moe import MoE
from megalm.nn.sublayer import SublayerHook


class AddLoRA(Converter):
    keys = ("model.lora_rank",)

    def convert(self, model: Decoder) -> None:
        for config, name, sublayer in model.all_sublayers():
            if name != "feed_forward" and not isinstance(sublayer, GatedDeltaNet):
                sublayer.add_hook(LoRA(config), "lora_adapter")


class LoRA(SublayerHook):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, rank, self.scale = config.hidden, config.lora_rank, config.lora_scale
        heads = {"query": config.heads, "key": config.kv_head_count, "value": config.kv_head_count}
        for part, count in heads.items():
            up = mpu.ColumnParallelLinear(rank, count * config.head_width, False, gather_output=False)
            self.add_module(part, _low_rank_product(nn.Linear(hidden, rank, False), up))
        down = mpu.RowParallelLinear(config.heads * config.head_width, rank, False, input_is_parallel=True)
        self.output = _low_rank_product(down, nn.Linear(rank, hidden, False))
        initialize_all_with(self, Normal(config.init_std))

    def after_projection(self, parts: tuple[str, ...], x: Tensor, y: Tensor) -> Tensor:
        return y + self.scale * torch.cat([getattr(self, part)(x) for part in parts], -1)


def _low_rank_product(down: nn.Module, up: nn.Module) -> nn.Module:
    product = nn.Sequential()
    product.down, product.up = down, initialize_all_with(up, ZEROS)
    return product


class AddIA3(Converter):
    keys = ("model.ia3",)

    def convert(self, model: Decoder) -> None:
        for config, name, sublayer in model.all_sublayers():
            inner_size = config.expert_hidden if isinstance(sublayer, MoE) else config.ffn_size
            hook = IA3Features(inner_size) if name == "feed_forward" else IA3KeysAndValues(config)
            if not isinstance(sublayer, GatedDeltaNet):
                sublayer.add_hook(initialize_all_with(hook, ONES), "ia3_adaptor")


class IA3KeysAndValues(SublayerHook):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.key = nn.Parameter(torch.ones(config.kv_head_count * config.head_width))
        self.value = nn.Parameter(torch.ones(config.kv_head_count * config.head_width))

    def after_projection(self, parts: tuple[str, ...], x: Tensor, y: Tensor) -> Tensor:
        if "key" not in parts:
            return y
        scales = mpu.scatter_to_model_parallel_region(torch.stack([self.key, self.value])).flatten()
        query_width = y.shape[-1] - len(scales)
        return y * nn.functional.pad(scales, (query_width, 0), value=1).to(y.dtype)


class IA3Features(SublayerHook):
    def __init__(self, inner_size: int) -> None:
        super().__init__()
        self.inner = nn.Parameter(torch.ones(inner_size))

    def before_output(self, inner: Tensor, ctx: LayerContext) -> Tensor:
        return inner * mpu.scatter_to_model_parallel_region(self.inner).to(inner.dtype)
