"""Position schemes that change the embeddings, or rotate the queries and keys (RoPE).

Angles are computed in fp32 in each pass, because bf16 cannot tell position 256 from 257.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.config import ModelConfig
from megalm.nn.context import AttentionMetadata, LayerContext
from megalm.nn.initializers import ByRole, initialize_with
from megalm.nn.masks import AttentionMask

QueryKeyMask = tuple[Tensor, Tensor, AttentionMask]


class PositionScheme(nn.Module):
    """The base class, which gives the model no positions. `positions` are always [batch or 1, queries]."""

    used_by_every_layer = True  # Of its parameters. Otherwise only the embedding uses them.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        """Add positions to the token vectors."""
        return x

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        """Compute, once for all layers, what attention over `keys` keys needs. `step_key` decides any dropout."""
        return AttentionMetadata(mask)

    @staticmethod
    def attention_module(config: ModelConfig) -> nn.Module | None:
        """The module in each attention, if any, that maps (query, key, ctx) to (query, key, mask)."""
        return None


class Learned(PositionScheme):
    used_by_every_layer = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.zeros(config.max_positions or 0, config.hidden))
        initialize_with(self, weight=ByRole("table"))

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + F.embedding(positions, self.weight)


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    return 1 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """All sines and then all cosines, as [..., width]."""
    angles = positions.unsqueeze(-1) * _frequencies(width, 10000.0, positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


class Sinusoidal(PositionScheme):
    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + sinusoids(positions, x.shape[-1]).to(x.dtype)


class RoPE(PositionScheme):
    """RoPE as in transformers' Llama, where feature i of a head pairs with feature i of its second half."""

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        config = self.config
        frequencies = _frequencies(config.head_width, config.rotary_base, positions.device)
        scaled = frequencies / config.rotary_stretch
        if config.rotary_original_positions:
            # Llama 3.1's scaling fades out between 1 and 4 rotations within the original context.
            rotations = frequencies * (config.rotary_original_positions / (2 * math.pi))
            scaled = scaled.lerp(frequencies, ((rotations - 1) / 3).clamp(0, 1))
        angles = positions[:, None, :, None] * scaled
        cos, sin = angles.cos(), angles.sin()
        return AttentionMetadata(mask, (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)))

    @staticmethod
    def attention_module(config: ModelConfig) -> nn.Module:
        return _ApplyRoPE()


class _ApplyRoPE(nn.Module):
    def forward(self, query: Tensor, key: Tensor, ctx: LayerContext) -> QueryKeyMask:
        cos, sin = (table.to(query.dtype) for table in ctx.attention.position_tables)
        query, key = (torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin) for x in (query, key))
        return query, key, ctx.attention.mask


class InterleavedRoPE(PositionScheme):
    """RoPE as in GPT-J, which rotates adjacent pairs at the start of each head."""

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        angles = positions[:, None, :, None] * _frequencies(self.config.rope_width, 10000.0, positions.device)
        return AttentionMetadata(mask, (angles.cos(), angles.sin(), angles.new_ones(1)))

    @staticmethod
    def attention_module(config: ModelConfig) -> nn.Module:
        return _ApplyInterleavedRoPE()


class XPos(InterleavedRoPE):
    """Rotates the first half of each head, and lets its scores decay with distance (Sun et al. 2022)."""

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        width, device = self.config.head_width // 2, positions.device
        positions = positions[:, None, :, None]
        angles = positions * _frequencies(width, 10000.0, device)
        decay_rates = (torch.arange(0, width, 2, device=device) + 0.4 * width) / (1.4 * width)
        return AttentionMetadata(mask, (angles.cos(), angles.sin(), decay_rates ** (positions / 512)))


class _ApplyInterleavedRoPE(nn.Module):
    def forward(self, query: Tensor, key: Tensor, ctx: LayerContext) -> QueryKeyMask:
        cos, sin, decay = ctx.attention.position_tables

        def rotate(x: Tensor, scale: Tensor) -> Tensor:
            rotated, rest = x.tensor_split([2 * cos.shape[-1]], -1)
            even, odd = rotated[..., ::2], rotated[..., 1::2]
            pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1) * scale.unsqueeze(-1)
            return torch.cat([pairs.flatten(-2).to(x.dtype), rest], -1)

        return rotate(query, decay), rotate(key, 1 / decay), ctx.attention.mask
