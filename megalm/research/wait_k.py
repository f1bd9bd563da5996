"""Wait-k (Ma et al. 2019), for simultaneous translation: target position t sees the first t + k source tokens."""

import torch
from torch import Tensor

import mpu
from megalm.models import Converter, Decoder, StackHook
from megalm.nn import LayerContext

_STREAM = 2**20 + 1  # The RNG stream after the encoder's.


class WaitK(Converter, StackHook):
    keys = ("model.wait_k",)

    def convert(self, model: Decoder) -> None:
        for stack in model.stacks():
            stack.is_causal = True
        model.hooks.append(self)

    def before_stack(self, positions: Tensor, ctx: LayerContext) -> LayerContext:
        k: int | Tensor = self.config.wait_k
        if self.config.mixed_wait_k and ctx.step_key is not None:
            k = 1 + (mpu.keyed_uniform(mpu.fold_keys(ctx.step_key, _STREAM)) * k).long()
        mask = ctx.attention.encoder_mask
        assert mask is not None
        has_arrived = torch.arange(mask.shape[-1], device=mask.device) < positions[:, None, :, None] + k
        return ctx.with_attention(encoder_mask=mask & has_arrived)
