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
    """RoPE as in transformers' Llama, where feature i of the rotated ones pairs with feature i of their second half."""

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        config = self.config
        frequencies = _frequencies(config.rope_width, config.rotary_base, positions.device)
        scaled = frequencies / config.rotary_stretch
        if original := config.rotary_original_positions:
            scaled = scaled.lerp(frequencies, self._unscaled_share(frequencies, original))
        tables = _rope_tables(positions, scaled, _yarn_attention_factor(config) if config.yarn else 1.0)
        if config.window_rotary_base is None:
            return AttentionMetadata(mask, tables)
        in_windows = _frequencies(config.rope_width, config.window_rotary_base, positions.device)
        return AttentionMetadata(mask, tables, window_position_tables=_rope_tables(positions, in_windows))

    def _unscaled_share(self, frequencies: Tensor, original: int) -> Tensor:
        """For each frequency, 0 if RoPE scaling applies to it in full, and 1 if it is left as it is."""
        config = self.config
        if (
            not config.yarn
        ):  # Llama 3.1's scaling fades out between 1 and 4 rotations within the original context.
            rotations = frequencies * (original / (2 * math.pi))
            return ((rotations - 1) / 3).clamp(0, 1)
        # YaRN fades it in over the indices of the frequencies, from `beta_fast` rotations down to `beta_slow`.
        first, last = (
            len(frequencies) * math.log(original / (2 * math.pi * rotations), config.rotary_base)
            for rotations in (config.yarn_beta_fast, config.yarn_beta_slow)
        )
        if config.yarn_truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, config.rope_width - 1)
        indices = torch.arange(len(frequencies), device=frequencies.device)
        return 1 - ((indices - first) / (last - first or 0.001)).clamp(0, 1)

    @staticmethod
    def attention_module(config: ModelConfig) -> nn.Module:
        return _ApplyRoPE(config.rotary_interleaved)


def _yarn_attention_factor(config: ModelConfig) -> float:
    return config.yarn_attention_factor or 1 + math.log(max(1.0, config.rotary_stretch)) / 10


def _rope_tables(positions: Tensor, frequencies: Tensor, factor: float = 1.0) -> tuple[Tensor, Tensor]:
    """The cosines and the signed sines, times `factor`, each as [batch or 1, 1, queries, rotated features]."""
    angles = positions[:, None, :, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    if factor != 1:
        cos, sin = cos * factor, sin * factor
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


class _ApplyRoPE(nn.Module):
    """Interleaved pairs are first moved to the two halves. Queries and keys move alike, so their scores stay."""

    def __init__(self, is_interleaved: bool) -> None:
        super().__init__()
        self.is_interleaved = is_interleaved

    def forward(self, query: Tensor, key: Tensor, ctx: LayerContext) -> QueryKeyMask:
        if not ctx.attention.position_tables:  # This layer has no RoPE.
            return query, key, ctx.attention.mask
        cos, sin = (table.to(query.dtype) for table in ctx.attention.position_tables)
        width = cos.shape[-1]

        def rotate(x: Tensor) -> Tensor:
            if width < x.shape[-1]:  # Partial RoPE.
                rotated, rest = x.split([width, x.shape[-1] - width], -1)
                return torch.cat([rotate(rotated), rest], -1)
            if self.is_interleaved:
                x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
            return torch.addcmul(x * cos, x.roll(width // 2, -1), sin)

        return rotate(query), rotate(key), ctx.attention.mask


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
        if not ctx.attention.position_tables:  # This layer has no RoPE.
            return query, key, ctx.attention.mask
        cos, sin, decay = ctx.attention.position_tables

        def rotate(x: Tensor, scale: Tensor) -> Tensor:
            rotated, rest = x.tensor_split([2 * cos.shape[-1]], -1)
            even, odd = rotated[..., ::2], rotated[..., 1::2]
            pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1) * scale.unsqueeze(-1)
            return torch.cat([pairs.flatten(-2).to(x.dtype), rest], -1)

        return rotate(query, decay), rotate(key, 1 / decay), ctx.attention.mask
