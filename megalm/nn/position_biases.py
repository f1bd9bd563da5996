"""Position schemes that add a bias to each score, by the distance between the query and the key."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.context import AttentionMetadata, LayerContext
from megalm.nn.initializers import ZEROS, initialize_all_with
from megalm.nn.masks import AttentionMask, distances
from megalm.nn.positions import PositionScheme, QueryKeyMask, sinusoids
from megalm.nn.projections import input_projection

_BUCKETS = 32
_FARTHEST_BUCKET = 128
_FARTHEST_RELATIVE = 1000


class _DistanceBias(PositionScheme):
    """One bias serves all layers."""

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        distance = distances(positions.shape[1], keys, positions.device)
        return AttentionMetadata(AttentionMask(self._masked_bias(distance, mask)))

    def _masked_bias(self, distance: Tensor, mask: AttentionMask) -> Tensor:
        raise NotImplementedError


def _slopes(heads: int, device: torch.device) -> Tensor:
    # Heads beyond a power of two take every other slope of the next power, as in the paper's code.
    power, numbers = 2 ** (heads.bit_length() - 1), torch.arange(1, heads + 1, device=device)
    return 2 ** (-8 / power * torch.where(numbers <= power, numbers, numbers - power - 0.5))


def _local_heads(values: Tensor) -> Tensor:
    return values.chunk(mpu.get_model_parallel_world_size())[mpu.get_model_parallel_rank()]


class Alibi(_DistanceBias):
    """ALiBi: each head's scores fall linearly with the distance, by a slope of its own."""

    def _head_slopes(self, device: torch.device) -> Tensor:
        return _slopes(self.config.heads, device)

    def _masked_bias(self, distance: Tensor, mask: AttentionMask) -> Tensor:
        slopes = _local_heads(self._head_slopes(distance.device)).view(1, -1, 1, 1)
        return mask.apply(slopes * -distance.abs())


class LearnedAlibi(Alibi):
    """`slope_bias` is added to the logarithm of each slope."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.slope_bias = nn.Parameter(torch.zeros(config.heads))
        initialize_all_with(self, ZEROS)

    def _head_slopes(self, device: torch.device) -> Tensor:
        return super()._head_slopes(device) * mpu.copy_to_model_parallel_region(self.slope_bias).float().exp()


class AlibiHalves(_DistanceBias):
    """For an encoder: the first half of the heads look only back, and the second, with the same slopes, ahead."""

    def _masked_bias(self, distance: Tensor, mask: AttentionMask) -> Tensor:
        slopes = _slopes(self.config.heads // 2, distance.device)
        bias = _local_heads(torch.cat([-slopes, slopes])).view(1, -1, 1, 1) * distance
        # Padding sees itself, since a query that sees no key has no softmax.
        return mask.apply(bias.masked_fill(bias > 0, -math.inf)).masked_fill(distance == 0, 0)


def _bucket(distance: Tensor, count: int) -> Tensor:
    """The first half of the buckets hold one distance each, and the rest widen logarithmically."""
    exact = count // 2
    wide = (distance.clamp(min=exact) / exact).log() / math.log(_FARTHEST_BUCKET / exact) * (count - exact)
    return torch.where(distance < exact, distance, (exact + wide.long()).clamp(max=count - 1))


class Buckets(_DistanceBias):
    """T5's relative bias: a learned number for each head and bucket of distances."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.bucket_bias = nn.Parameter(torch.zeros(config.heads, _BUCKETS))
        initialize_all_with(self, ZEROS)

    def _buckets(self, distance: Tensor) -> Tensor:
        return _bucket(distance.clamp(min=0), _BUCKETS)

    def _masked_bias(self, distance: Tensor, mask: AttentionMask) -> Tensor:
        table = _local_heads(mpu.copy_to_model_parallel_region(self.bucket_bias))
        return mask.apply(F.embedding(self._buckets(distance), table.t()).permute(2, 0, 1).unsqueeze(0))


class BucketsBothWays(Buckets):
    """For an encoder: half of the buckets look back, and half ahead."""

    def _buckets(self, distance: Tensor) -> Tensor:
        return _bucket(distance.abs(), _BUCKETS // 2) + (distance < 0) * (_BUCKETS // 2)


class Relative(PositionScheme):
    """Transformer-XL's relative positions. Its two biases serve all layers, and every tensor rank holds them whole."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.content_bias = nn.Parameter(torch.zeros(config.heads * config.head_width))
        self.distance_bias = nn.Parameter(torch.zeros(config.heads * config.head_width))
        initialize_all_with(self, ZEROS)

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        config, device, queries = self.config, positions.device, positions.shape[1]
        # The span is rounded up to a power of two, so that the table seldom changes while decoding.
        span = min(config.attention_span or config.max_positions or 1, 1 << (keys - 1).bit_length())
        table = sinusoids(torch.arange(span, device=device), config.hidden).to(self.content_bias.dtype)
        if step_key is not None:
            table = mpu.keyed_dropout(table, config.hidden_dropout_p, mpu.index_keys(step_key, span))
        distance = distances(queries, keys, device)
        visible = (distance >= 0) & (distance < span)
        if (dense := mask.to_dense(queries, keys, device)) is not None:
            visible = visible & dense
        biases = mpu.copy_to_model_parallel_region(torch.stack([self.content_bias, self.distance_bias]))
        return AttentionMetadata(AttentionMask(visible), (table.flip(0), biases))

    @staticmethod
    def attention_module(config: ModelConfig) -> nn.Module:
        return _RelativeScores(config)


class _RelativeScores(nn.Module):
    uses_per_token = 0  # It projects the table of distances, and no token.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.relative = input_projection(config, config.heads * config.head_width)

    def forward(self, query: Tensor, key: Tensor, ctx: LayerContext) -> QueryKeyMask:
        (table, biases), mask = ctx.attention.position_tables, ctx.attention.mask
        assert mask.dense is not None
        _, heads, queries, head_size = query.shape
        span, keys = len(table), mask.dense.shape[-1]
        local_biases = biases.view(2, -1, heads, 1, head_size)[:, mpu.get_model_parallel_rank()]
        content_bias, distance_bias = local_biases.to(query.dtype)
        project = partial(self.relative, table)
        relative = project() if ctx.cache is None else ctx.cache.constant(span, project)
        relative = relative.view(span, heads, head_size).permute(1, 2, 0)
        by_distance = ((query + distance_bias) * head_size**-0.5) @ relative
        # The relative shift: reading rows that are padded to width + 1 as rows of `width` moves row i right by i.
        width = span + queries - 1
        band = (
            F.pad(by_distance, (0, queries)).flatten(2)[..., : queries * width].unflatten(2, (queries, width))
        )
        by_key = band[..., -keys:] if width >= keys else F.pad(band, (keys - width, 0))
        return query + content_bias, key, AttentionMask(mask.apply(by_key))


class RelativeCapped(PositionScheme):
    """Transformer-XL's scores with no memory. Each layer has its own biases, and distances are capped."""

    def metadata(
        self, positions: Tensor, keys: int, mask: AttentionMask, step_key: Tensor | None
    ) -> AttentionMetadata:
        device = positions.device
        table = sinusoids(torch.arange(min(keys, _FARTHEST_RELATIVE + 1), device=device), self.config.hidden)
        distance = distances(positions.shape[1], keys, device).clamp(0, _FARTHEST_RELATIVE)
        return AttentionMetadata(mask, (table, distance))

    @staticmethod
    def attention_module(config: ModelConfig) -> nn.Module:
        return _CappedScores(config)


class _CappedScores(_RelativeScores):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.content_bias = nn.Parameter(torch.zeros(config.heads * config.head_width))
        self.distance_bias = nn.Parameter(torch.zeros(config.heads * config.head_width))
        initialize_all_with(self, ZEROS)

    def forward(self, query: Tensor, key: Tensor, ctx: LayerContext) -> QueryKeyMask:
        table, distance = ctx.attention.position_tables
        batch, heads, _, head_size = query.shape
        biases = mpu.scatter_to_model_parallel_region(torch.stack([self.content_bias, self.distance_bias]))
        content_bias, distance_bias = biases.view(2, heads, 1, head_size).to(query.dtype)
        relative = self.relative(table.to(query.dtype)).view(-1, heads, head_size).permute(1, 2, 0)
        by_distance = ((query + distance_bias) * head_size**-0.5) @ relative
        by_key = by_distance.gather(3, distance.expand(batch, heads, -1, -1))
        return query + content_bias, key, AttentionMask(ctx.attention.mask.apply(by_key))
