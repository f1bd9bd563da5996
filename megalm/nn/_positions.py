"""Position schemes. Each may add to the embeddings, shape the View, and have a part in every attention.

Angles are worked out in fp32 on each pass: a half type cannot tell position 256 from 257.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._cache import LayerCache
from megalm.nn._view import View, distances, masked


class NoPositions(nn.Module):
    """The base of the others. `positions` are [batch or 1, queries], and `step_key` decides any dropout."""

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


class _TurnPairs(nn.Module):
    def forward(
        self, query: Tensor, key: Tensor, view: View, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        cos, sin, fade = view.terms

        def turn(x: Tensor, scale: Tensor) -> Tensor:
            half, rest = x.chunk(2, -1)
            even, odd = half[..., ::2], half[..., 1::2]
            pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1) * scale.unsqueeze(-1)
            return torch.cat([pairs.flatten(-2).to(x.dtype), rest], -1)

        return turn(query, fade), turn(key, 1 / fade), view.mask


def _slopes(heads: int, device: torch.device) -> Tensor:
    # Heads beyond a power of two take every other slope of the next power, as in the paper's code.
    power, numbers = 2 ** (heads.bit_length() - 1), torch.arange(1, heads + 1, device=device)
    return 2 ** (-8 / power * torch.where(numbers <= power, numbers, numbers - power - 0.5))


def _own_heads(values: Tensor) -> Tensor:
    return values.chunk(mpu.get_model_parallel_world_size())[mpu.get_model_parallel_rank()].view(1, -1, 1, 1)


class Alibi(NoPositions):
    """Each head's scores fall with the distance, by a slope of its own."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        back = distances(positions.shape[1], key_count, positions.device)
        return View(masked(_own_heads(_slopes(self.config.heads, positions.device)) * -back.abs(), mask))


class AlibiHalves(NoPositions):
    """For an encoder: the first half of the heads look only back, and the second, with the same slopes, ahead."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        slopes = _slopes(self.config.heads // 2, positions.device)
        back = distances(positions.shape[1], key_count, positions.device)
        bias = _own_heads(torch.cat([-slopes, slopes])) * back
        # Padding sees itself, since a row that sees nothing has no softmax.
        return View(masked(bias.masked_fill(bias > 0, -math.inf), mask).masked_fill(back == 0, 0))


class Relative(NoPositions):
    """Transformer-XL's. Its two biases serve all layers. Every rank holds them whole, and uses its heads' share."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.content_bias = nn.Parameter(torch.zeros(config.heads * config.head_width))
        self.distance_bias = nn.Parameter(torch.zeros(config.heads * config.head_width))

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        config, device = self.config, positions.device
        # Rounded up, so that a decoder's table seldom changes.
        span = min(config.attention_span or config.max_positions or 1, 1 << (key_count - 1).bit_length())
        table = sinusoids(torch.arange(span, device=device), config.hidden).to(self.content_bias.dtype)
        if step_key is not None:
            table = mpu.keyed_dropout(table, config.hidden_rate, mpu.index_keys(step_key, span))
        back = distances(positions.shape[1], key_count, device)
        near = (back >= 0) & (back < span)
        biases = mpu.copy_to_model_parallel_region(torch.stack([self.content_bias, self.distance_bias]))
        return View(near if mask is None else mask & near, (table.flip(0), biases))

    @staticmethod
    def in_attention(config: ModelConfig) -> nn.Module:
        return _RelativeScores(config)


class _RelativeScores(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.heads * config.head_width
        self.relative = mpu.ColumnParallelLinear(config.hidden, width, config.bias, gather_output=False)

    def forward(
        self, query: Tensor, key: Tensor, view: View, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        (table, biases), (_, heads, length, size) = view.terms, query.shape
        assert view.mask is not None
        span, key_count = len(table), view.mask.shape[-1]
        content_bias, distance_bias = biases.view(2, -1, heads, 1, size)[:, mpu.get_model_parallel_rank()].to(
            query.dtype
        )
        relative = (
            self.relative(table) if cache is None else cache.constant(span, lambda: self.relative(table))
        )
        by_distance = ((query + distance_bias) * size**-0.5) @ relative.view(span, heads, size).permute(
            1, 2, 0
        )
        # Reading rows that are padded to width + 1 as rows of `width` moves row i right by i: a band of keys.
        width = span + length - 1
        band = F.pad(by_distance, (0, length)).flatten(2)[..., : length * width].unflatten(2, (length, width))
        by_key = band[..., -key_count:] if width >= key_count else F.pad(band, (key_count - width, 0))
        return query + content_bias, key, masked(by_key, view.mask)


SCHEMES: dict[str, type[NoPositions]] = {
    "learned": Learned,
    "sinusoidal": Sinusoidal,
    "rotary": Rotary,
    "xpos": XPos,
    "alibi": Alibi,
    "alibi_halves": AlibiHalves,
    "relative": Relative,
    "none": NoPositions,
}
