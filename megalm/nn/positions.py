"""Position schemes. Each may add to the embeddings, shape the View, and have a part in every attention.

Angles are worked out in fp32 on each pass: a half type cannot tell position 256 from 257.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.config import ModelConfig
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View


class NoPositions(nn.Module):
    """The base of the others. `positions` are [batch or 1, queries], and `step_key` decides any dropout."""

    reads_mask = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        return View(mask)

    @staticmethod
    def in_attention(config: ModelConfig) -> nn.Module | None:
        """A module from (query, key, view, cache) to (query, key, mask), with [batch, heads, seq, head size]."""
        return None


class Learned(NoPositions):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.zeros(config.max_positions or 0, config.hidden))

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + F.embedding(positions, self.weight)


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    return 1 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """All sines, then all cosines [..., width]."""
    angles = positions.unsqueeze(-1) * _frequencies(width, 10000.0, positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


class Sinusoidal(NoPositions):
    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + sinusoids(positions, x.shape[-1]).to(x.dtype)


class Rotary(NoPositions):
    """As in transformers' Llama: feature i of a head pairs with feature i of its second half."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        config = self.config
        frequencies = _frequencies(config.head_width, config.rotary_base, positions.device)
        slowed = frequencies / config.rotary_stretch
        if config.rotary_original_positions:  # From 1 to 4 turns in that context, the stretch fades out.
            turns = frequencies * (config.rotary_original_positions / (2 * math.pi))
            slowed = slowed.lerp(frequencies, ((turns - 1) / 3).clamp(0, 1))
        angles = positions[:, None, :, None] * slowed
        cos, sin = angles.cos(), angles.sin()
        return View(mask, (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)))

    @staticmethod
    def in_attention(config: ModelConfig) -> nn.Module:
        return _Turn()


class _Turn(nn.Module):
    def forward(
        self, query: Tensor, key: Tensor, view: View, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        cos, sin = (term.to(query.dtype) for term in view.terms)
        query, key = (torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin) for x in (query, key))
        return query, key, view.mask


class XPos(NoPositions):
    """Turns adjacent pairs in the first half of a head, and lets their scores fade with distance (Sun et al. 2022)."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        width, device = self.config.head_width // 2, positions.device
        places = positions[:, None, :, None]
        angles = places * _frequencies(width, 10000.0, device)
        fade = ((torch.arange(0, width, 2, device=device) + 0.4 * width) / (1.4 * width)) ** (places / 512)
        return View(mask, (angles.cos(), angles.sin(), fade))

    @staticmethod
    def in_attention(config: ModelConfig) -> nn.Module:
        return _TurnPairs()


class RotaryPairs(NoPositions):
    """As in GPT-J: adjacent pairs at the start of a head are turned."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        angles = positions[:, None, :, None] * _frequencies(
            self.config.turned_width, 10000.0, positions.device
        )
        return View(mask, (angles.cos(), angles.sin(), angles.new_ones(1)))

    @staticmethod
    def in_attention(config: ModelConfig) -> nn.Module:
        return _TurnPairs()


class _TurnPairs(nn.Module):
    def forward(
        self, query: Tensor, key: Tensor, view: View, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        cos, sin, fade = view.terms

        def turn(x: Tensor, scale: Tensor) -> Tensor:
            turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
            even, odd = turned[..., ::2], turned[..., 1::2]
            pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1) * scale.unsqueeze(-1)
            return torch.cat([pairs.flatten(-2).to(x.dtype), rest], -1)

        return turn(query, fade), turn(key, 1 / fade), view.mask
