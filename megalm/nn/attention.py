"""Attention. Each rank of a tensor group computes its own heads, and a context group shares those out."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.attention_kernels import FLASH_BY_DOCUMENT, fused_attention
from megalm.nn.documents import flash_by_document, has_flash_by_document
from megalm.nn.dropout import Site
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View, masked
from megalm.nn.norms import HeadNorm
from megalm.nn.schemes import SCHEMES
from megalm.nn.sequence_sharding import Split
from megalm.nn.sublayer import Sublayer


class Attention(Sublayer):
    """With `keyed_dropout` the mask is the same on any layout. Without it, the fused kernel draws its own."""

    site: int
    prefers_cudnn = False  # Set where that is the GPU's fastest kernel, and training keeps to one shape.

    def __init__(self, config: ModelConfig, keyed_dropout: bool = True) -> None:
        super().__init__()
        ranks, size = mpu.get_model_parallel_world_size(), config.head_width
        self.head_size = size
        self.local_heads = mpu.divide(config.heads, ranks)
        self.local_kv_heads = mpu.divide(config.kv_head_count, ranks)
        self.first_head = mpu.get_model_parallel_rank() * self.local_heads
        self.rate = config.attention_rate
        self.scale = size**-0.5 if config.scale_attention else 1.0
        self.keyed_dropout = keyed_dropout
        parts = {"query": config.heads * size} | dict.fromkeys(("key", "value"), config.kv_head_count * size)
        self._add_inputs(config, parts)
        self.query_norm = HeadNorm(size, config.norm_eps) if config.qk_norm else nn.Identity()
        self.key_norm = HeadNorm(size, config.norm_eps) if config.qk_norm else nn.Identity()
        self.output = mpu.RowParallelLinear(
            parts["query"], config.hidden, config.bias, input_is_parallel=True
        )

    def _add_inputs(self, config: ModelConfig, parts: dict[str, int]) -> None:
        raise NotImplementedError

    def _heads(self, projected: Tensor, counts: list[int], split: Split) -> list[Tensor]:
        """Each part as [batch, heads, seq, head size]."""
        parts: Sequence[Tensor] = projected.unflatten(-1, (-1, self.head_size)).split(counts, 2)
        if split.context > 1:  # Ranks whose queries share a key-value head each need it.
            # A compiler that has met other sizes makes these symbols, which `gcd` does not take.
            ranks = operator.index(split.context)
            repeats = [ranks // math.gcd(operator.index(count), ranks) for count in counts]
            parts = [
                part if n == 1 else part.repeat_interleave(n, 2)
                for part, n in zip(parts, repeats, strict=True)
            ]
        return [part.transpose(1, 2) for part in split.to_heads(parts)]

    def _finish(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        view: View,
        keys: Tensor | None,
        cache: LayerCache | None,
    ) -> Tensor:
        for plugin in self.plugins:
            key, value, mask = plugin.before_scores(query, key, value, mask, view, cache)
        # Only these keep the scores. The fused kernel makes them again by itself.
        if (keys is not None and self.rate and self.keyed_dropout) or (
            mask is not None and mask.requires_grad
        ):
            mixed = self._redone(
                self._attend, query, key, value, mask, keys, view, draws=not self.keyed_dropout
            )
        else:
            mixed = self._attend(query, key, value, mask, keys, view)
        return self._project(
            self.output, ("output",), self._plugged(view.split.to_tokens(mixed), view), view.split
        )

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        keys: Tensor | None,
        view: View,
    ) -> Tensor:
        """Returns [batch, seq, heads x head size]."""
        heads, split = query.shape[1], view.split
        rate, group = 0.0 if keys is None else self.rate, heads // key.shape[1]
        if mask is not None and mask.dim() == 4 and mask.shape[1] > 1:
            mask = split.own_heads(mask, 1)
        # The CPU's fused kernel is slow on sentences, whose scores are no larger than their queries anyway.
        short = (
            query.is_cpu and query.requires_grad and key.shape[2] <= self.head_size and view.bounds is None
        )
        by_hand = self.keyed_dropout if rate else short
        if by_hand:
            if group > 1:
                key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
            weights = _probabilities((query * self.scale) @ key.transpose(2, 3), mask)
            if keys is not None and rate:
                first = self.first_head + split.context_rank * heads
                head_keys = mpu.index_keys(mpu.fold_keys(keys, self.site), heads, first)
                weights = mpu.keyed_dropout(weights, rate, mpu.index_keys(head_keys, query.shape[2]))
            mixed = weights @ value
        elif view.bounds is not None:
            mixed = flash_by_document(query, key, value, view.bounds, rate, self.scale)
        elif group > 1 and query.shape[2] == 1 and mask is not None and not rate:
            # In a GQA decoding step, a group's heads become one head's queries, so the KV cache is not repeated.
            if mask.dim() == 4 and mask.shape[1] > 1:
                mask = mask.unflatten(1, (-1, group)).squeeze(3)
            grouped = query.unflatten(1, (-1, group)).squeeze(3)
            mixed = fused_attention(grouped, key, value, mask, 0.0, self.scale, False).reshape(query.shape)
        else:
            cudnn = self.prefers_cudnn and self.training
            mixed = fused_attention(query, key, value, mask, rate, self.scale, cudnn)
        return mixed.transpose(1, 2).flatten(2)


def _probabilities(scores: Tensor, mask: Tensor | None) -> Tensor:
    """As in the fused kernels, a query that sees nothing, such as padding on the left, gets zeros."""
    if mask is None:
        return masked(scores, None).softmax(-1)
    return torch.ops.aten._safe_softmax(masked(scores, mask), -1)


def _projection(config: ModelConfig, parts: dict[str, int]) -> mpu.ColumnParallelLinear:
    return mpu.ColumnParallelLinear(
        config.hidden, sum(parts.values()), config.bias, gather_output=False, parts=parts
    )


class SelfAttention(Attention):
    site = Site.PROBABILITIES

    def _add_inputs(self, config: ModelConfig, parts: dict[str, int]) -> None:
        self.qkv = _projection(config, parts)
        self.positions = SCHEMES[config.positions].in_attention(config)

    def takes_bounds(self, x: Tensor, draws: bool) -> bool:
        """Whether a view's `bounds` can stand for a mask, on states like `x`, in a pass that `draws` dropout."""
        if (draws and self.rate and self.keyed_dropout) or any(plugin.reads_mask for plugin in self.plugins):
            return False
        autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
        return FLASH_BY_DOCUMENT.enabled and has_flash_by_document(
            x.device, torch.get_autocast_dtype("cuda") if autocast else x.dtype, self.head_size
        )

    def _compute(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None) -> Tensor:
        query, key, value = self._heads(
            self._project(self.qkv, ("query", "key", "value"), x, view.split),
            [self.local_heads, *[self.local_kv_heads] * 2],
            view.split,
        )
        if view.memory is not None:  # It leads `x`, and asks nothing.
            query = query[:, :, view.memory.shape[1] :]
        query, key, mask = self.query_norm(query), self.key_norm(key), view.mask
        if self.positions is not None:
            query, key, mask = self.positions(query, key, view, cache)
        if cache is not None:
            key, value, mask = cache.extend(key, value, mask)
        return self._finish(query, key, value, mask, view, keys, cache)


class CrossAttention(Attention):
    """Over `view.source`. Several consecutive rows of `x`, such as a beam's, may share one of its rows."""

    site = Site.CROSS_PROBABILITIES

    def _add_inputs(self, config: ModelConfig, parts: dict[str, int]) -> None:
        self.query = _projection(config, {"query": parts["query"]})
        self.key_value = _projection(config, {name: parts[name] for name in ("key", "value")})

    def _compute(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None) -> Tensor:
        assert view.source is not None
        if cache is not None and cache.source is not None:
            key, value = cache.source
        else:
            gathered = view.within_tensor_group().split
            projected = self._project(self.key_value, ("key", "value"), view.source, gathered)
            key, value = self._heads(projected, [self.local_kv_heads] * 2, gathered)
            key = self.key_norm(key)
            if cache is not None:
                cache.source = key, value
        projected = self._project(self.query, ("query",), x, view.split)
        (query,) = self._heads(
            projected.reshape(len(key), -1, projected.shape[2]), [self.local_heads], view.split
        )
        return self._finish(self.query_norm(query), key, value, view.source_mask, view, keys, cache).view_as(
            x
        )
