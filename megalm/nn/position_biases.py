"""Position schemes that add to each score by the distance between the query and the key."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View, distances, masked
from megalm.nn.positions import NoPositions, sinusoids

_BUCKETS, _FARTHEST_BUCKET = 32, 128
_FARTHEST_RELATIVE = 1000


class _Biases(NoPositions):
    reads_mask = True


def _slopes(heads: int, device: torch.device) -> Tensor:
    # Heads beyond a power of two take every other slope of the next power, as in the paper's code.
    power, numbers = 2 ** (heads.bit_length() - 1), torch.arange(1, heads + 1, device=device)
    return 2 ** (-8 / power * torch.where(numbers <= power, numbers, numbers - power - 0.5))


def _own_heads(values: Tensor) -> Tensor:
    return values.chunk(mpu.get_model_parallel_world_size())[mpu.get_model_parallel_rank()].view(1, -1, 1, 1)


class Alibi(_Biases):
    """Each head's scores fall with the distance, by a slope of its own."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        back = distances(positions.shape[1], key_count, positions.device)
        return View(masked(_own_heads(_slopes(self.config.heads, positions.device)) * -back.abs(), mask))


class AlibiLearned(_Biases):
    """`slope_bias` is added to the logarithm of each slope."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.slope_bias = nn.Parameter(torch.zeros(config.heads))

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        factors = mpu.copy_to_model_parallel_region(self.slope_bias).float().exp()
        back = distances(positions.shape[1], key_count, positions.device)
        return View(
            masked(_own_heads(_slopes(self.config.heads, positions.device) * factors) * -back.abs(), mask)
        )


class AlibiHalves(_Biases):
    """For an encoder: the first half of the heads look only back, and the second, with the same slopes, ahead."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        slopes = _slopes(self.config.heads // 2, positions.device)
        back = distances(positions.shape[1], key_count, positions.device)
        bias = _own_heads(torch.cat([-slopes, slopes])) * back
        # Padding sees itself, since a row that sees nothing has no softmax.
        return View(masked(bias.masked_fill(bias > 0, -math.inf), mask).masked_fill(back == 0, 0))


def _bucket(distance: Tensor, count: int) -> Tensor:
    """The first half have one distance each, and the rest widen logarithmically."""
    exact = count // 2
    wide = (distance.clamp(min=exact) / exact).log() / math.log(_FARTHEST_BUCKET / exact) * (count - exact)
    return torch.where(distance < exact, distance, (exact + wide.long()).clamp(max=count - 1))


class Buckets(_Biases):
    """T5's: a learned number for each head and bucket of distances, shared by all layers."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.bucket_bias = nn.Parameter(torch.zeros(config.heads, _BUCKETS))

    def _buckets(self, back: Tensor) -> Tensor:
        return _bucket(back.clamp(min=0), _BUCKETS)

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        table = mpu.copy_to_model_parallel_region(self.bucket_bias)
        own = table.chunk(mpu.get_model_parallel_world_size())[mpu.get_model_parallel_rank()]
        buckets = self._buckets(distances(positions.shape[1], key_count, positions.device))
        return View(masked(F.embedding(buckets, own.t()).permute(2, 0, 1).unsqueeze(0), mask))


class BucketsBothWays(Buckets):
    """For an encoder: half of the buckets look back, and half ahead."""

    def _buckets(self, back: Tensor) -> Tensor:
        return _bucket(back.abs(), _BUCKETS // 2) + (back < 0) * (_BUCKETS // 2)


class Relative(_Biases):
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


class RelativeCapped(_Biases):
    """Transformer-XL's scores with no memory: each layer has its own biases, and all far keys are equally far."""

    def view(self, positions: Tensor, key_count: int, mask: Tensor | None, step_key: Tensor | None) -> View:
        device = positions.device
        table = sinusoids(
            torch.arange(min(key_count, _FARTHEST_RELATIVE + 1), device=device), self.config.hidden
        )
        return View(
            mask, (table, distances(positions.shape[1], key_count, device).clamp(0, _FARTHEST_RELATIVE))
        )

    @staticmethod
    def in_attention(config: ModelConfig) -> nn.Module:
        return _CappedScores(config)


class _CappedScores(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.heads * config.head_width
        self.relative = mpu.ColumnParallelLinear(config.hidden, width, config.bias, gather_output=False)
        self.content_bias = nn.Parameter(torch.zeros(width))
        self.distance_bias = nn.Parameter(torch.zeros(width))

    def forward(
        self, query: Tensor, key: Tensor, view: View, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        (table, back), (batch, heads, _, size) = view.terms, query.shape
        biases = mpu.scatter_to_model_parallel_region(torch.stack([self.content_bias, self.distance_bias]))
        content_bias, distance_bias = biases.view(2, heads, 1, size).to(query.dtype)
        relative = self.relative(table.to(query.dtype)).view(-1, heads, size).permute(1, 2, 0)
        by_distance = ((query + distance_bias) * size**-0.5) @ relative
        return (
            query + content_bias,
            key,
            masked(by_distance.gather(3, back.expand(batch, heads, -1, -1)), view.mask),
        )
