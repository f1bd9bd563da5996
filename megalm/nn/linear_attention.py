"""Gated DeltaNet, the linear attention of Qwen3-Next. Its cost per token does not grow with the context."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.block import LayerSpec
from megalm.nn.context import LayerContext
from megalm.nn.delta_rule import delta_rule
from megalm.nn.initializers import ONES, FromUniform, Normal, initialize_with
from megalm.nn.projections import ShardedTensor, input_projection, output_projection
from megalm.nn.sublayer import Sublayer


def _log_rate(uniform: Tensor) -> Tensor:
    return (1 + 15 * uniform).log()


def _step_bias(uniform: Tensor) -> Tensor:
    """Its softplus is log-uniform from 0.001 to 0.1. With the rates from 1 to 16, that is Mamba-2's start."""
    return (0.001 * 100**uniform).expm1().log()


class GatedDeltaNet(Sublayer):
    """A short causal convolution, the gated delta rule, and a gated RMSNorm of each head.

    Neither the convolution nor the state reaches across a document border. Tensor ranks shard the heads, and context
    ranks shard each tensor rank's heads, as they do in softmax attention.
    """

    takes_sequence_shards = True

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        self.sizes = sizes = config.linear_sizes
        self.eps, self.conv_size = config.norm_eps, config.linear_conv_size
        key_width, value_width = sizes.key_heads * sizes.key_size, sizes.value_heads * sizes.value_size
        convolved = {"query": key_width, "key": key_width, "value": value_width}
        widths = {**convolved, "beta": sizes.value_heads, "decay": sizes.value_heads, "gate": value_width}
        self.local_widths = [
            mpu.divide(width, mpu.get_model_parallel_world_size()) for width in widths.values()
        ]
        self.input = input_projection(config, widths, False)
        self.conv = ShardedTensor(
            {f"{part}_conv": width for part, width in convolved.items()},
            Normal((3 * self.conv_size) ** -0.5),
            trailing=(1, self.conv_size),
        )
        self.log_rate = ShardedTensor(sizes.value_heads, FromUniform(_log_rate))
        self.step_bias = ShardedTensor(sizes.value_heads, FromUniform(_step_bias))
        self.norm_weight = nn.Parameter(torch.ones(sizes.value_size))
        initialize_with(self, norm_weight=ONES)
        self.output = output_projection(config, value_width, False)

    def extra_flops(self, keys: int) -> int:
        """The recurrence reads the state twice and writes it once."""
        return 6 * self.sizes.value_heads * self.sizes.key_size * self.sizes.value_size

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        sharding, sizes = ctx.sharding, self.sizes
        projected = self.input(x, sequence_parallel=sharding.tensor > 1)
        *parts, gate = projected.split(self.local_widths, -1)
        if sharding.context > 1:  # Each part's features are ordered by head, so they can travel one by one.
            parts = [part.squeeze(3) for part in sharding.to_heads([part.unsqueeze(3) for part in parts])]
        query, key, value, beta, decay = parts  # [batch, whole sequence, this rank's features]

        earlier_inputs, state = (
            ctx.cache.states if ctx.cache is not None and ctx.cache.states else (None, None)
        )
        history = ctx.attention.history
        mixed, last_inputs = self._convolve(torch.cat([query, key, value], -1), earlier_inputs, ctx)
        query, key, value = mixed.split([query.shape[2], key.shape[2], value.shape[2]], -1)

        wide = torch.promote_types(x.dtype, torch.float32)
        rate, step_bias = (sharding.local_heads(own().to(wide), 0) for own in (self.log_rate, self.step_bias))
        outputs, state = delta_rule(
            self._unit_heads(query.to(wide), sizes.key_size**-0.5),
            self._unit_heads(key.to(wide), 1.0),
            value.unflatten(-1, (-1, sizes.value_size)).transpose(1, 2),
            (-rate.exp() * F.softplus(decay.to(wide) + step_bias)).transpose(1, 2),
            beta.to(wide).sigmoid().transpose(1, 2),
            None if history is None else history == 0,
            state,
        )
        if ctx.cache is not None:
            ctx.cache.keep_states(last_inputs, state)

        # One norm weight serves all heads, so the tensor ranks sum its gradient.
        gain = mpu.copy_to_model_parallel_region(self.norm_weight).to(wide)
        normalized = F.rms_norm(outputs.transpose(1, 2).to(wide), (sizes.value_size,), gain, self.eps)
        gated = sharding.to_tokens(normalized.flatten(2).to(gate.dtype)) * F.silu(gate)
        return self.output(gated, sequence_parallel=sharding.tensor > 1)

    def _convolve(self, x: Tensor, earlier: Tensor | None, ctx: LayerContext) -> tuple[Tensor, Tensor]:
        """The depthwise convolution and SiLU of `x` [batch, seq, features], and the inputs that the next call needs."""
        by_part = self.conv().squeeze(1).split(self.local_widths[:3])
        taps = torch.cat([ctx.sharding.local_heads(part, 0) for part in by_part]).t().contiguous().to(x.dtype)
        reach, length, history = self.conv_size - 1, x.shape[1], ctx.attention.history
        padded = F.pad(x, (0, 0, reach, 0)) if earlier is None else torch.cat([earlier, x], 1)
        total = x * taps[reach]
        for distance in range(1, self.conv_size):
            shifted = padded[:, reach - distance : reach - distance + length]
            if history is not None:
                shifted = shifted * (history >= distance).unsqueeze(-1)
            total = torch.addcmul(total, shifted, taps[reach - distance])
        return F.silu(total), padded[:, length:]

    def _unit_heads(self, x: Tensor, scale: float) -> Tensor:
        """Scale each head to the length `scale`, and repeat it for each of its value heads."""
        heads = x.unflatten(-1, (-1, self.sizes.key_size)).transpose(1, 2)
        heads = heads * ((heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt() * scale)
        group = self.sizes.value_heads // self.sizes.key_heads
        return heads if group == 1 else heads.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2)
