"""LayerDrop (Fan et al. 2019): in each training step, each layer is skipped with some probability."""

import torch
from torch import Tensor

import mpu
from megalm.models import Converter, Decoder, StackHook
from megalm.nn import LayerContext

_STREAM = 7  # The RNG stream after those of `RngStream`.


class LayerDrop(Converter, StackHook):
    keys = ("model.layer_drop",)

    def convert(self, model: Decoder) -> None:
        for stack in model.stacks():
            stack.layers_use_step_key = True
            stack.hooks.append(self)

    def after_layer(self, x: Tensor, y: Tensor, ctx: LayerContext) -> Tensor:
        # The layer has run all the same, because every backend needs each parameter's gradient, if only zeros.
        if ctx.step_key is None:
            return y
        return torch.where(
            mpu.keyed_uniform(mpu.fold_keys(ctx.step_key, _STREAM)) < self.config.layer_drop, x, y
        )
