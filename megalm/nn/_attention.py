"""Attention. Each rank of a tensor group computes its own heads."""

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._cache import LayerCache
from megalm.nn._norms import HeadNorm
from megalm.nn._positions import SCHEMES
from megalm.nn._view import View, masked


class SelfAttention(nn.Module):
    """With `keyed_dropout` the mask is the same on any layout. Without it, the fused kernel draws its own."""

    def __init__(self, config: ModelConfig, keyed_dropout: bool = True) -> None:
        super().__init__()
        ranks, size = mpu.get_model_parallel_world_size(), config.head_width
        self.head_size = size
        self.local_heads = mpu.divide(config.heads, ranks)
        self.local_kv_heads = mpu.divide(config.kv_head_count, ranks)
        self.first_head = mpu.get_model_parallel_rank() * self.local_heads
        self.rate = config.attention_rate
        self.keyed_dropout = keyed_dropout
        parts = {"query": config.heads * size} | dict.fromkeys(("key", "value"), config.kv_head_count * size)
        self.qkv = mpu.ColumnParallelLinear(
            config.hidden, sum(parts.values()), config.bias, gather_output=False, parts=parts
        )
        self.query_norm = HeadNorm(size, config.norm_eps) if config.qk_norm else None
        self.key_norm = HeadNorm(size, config.norm_eps) if config.qk_norm else None
        self.positions = SCHEMES[config.positions].in_attention(config)
        self.output = mpu.RowParallelLinear(
            parts["query"], config.hidden, config.bias, input_is_parallel=True
        )

    def forward(self, x: Tensor, view: View, keys: Tensor | None, cache: LayerCache | None = None) -> Tensor:
        counts = [self.local_heads, self.local_kv_heads, self.local_kv_heads]
        parts = self.qkv(x).unflatten(-1, (-1, self.head_size)).split(counts, 2)
        query, key, value = (part.transpose(1, 2) for part in parts)  # [batch, heads, seq, head size]
        if view.memory is not None:  # It leads `x`, and asks nothing.
            query = query[:, :, view.memory.shape[1] :]
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        mask = view.mask
        if self.positions is not None:
            query, key, mask = self.positions(query, key, view, cache)
        if cache is not None:
            key, value = cache.extend(key, value)
        return self.output(self._attend(query, key, value, mask, keys).transpose(1, 2).flatten(2))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keys: Tensor | None
    ) -> Tensor:
        rate, group = 0.0 if keys is None else self.rate, self.local_heads // self.local_kv_heads
        by_hand = rate and self.keyed_dropout
        if group > 1 and (by_hand or (mask is not None and not query.is_cpu)):  # No GPU kernel has both.
            key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
        if keys is not None and by_hand:
            scores = masked((query * self.head_size**-0.5) @ key.transpose(2, 3), mask)
            row_keys = mpu.index_keys(mpu.index_keys(keys, self.local_heads, self.first_head), query.shape[2])
            return mpu.keyed_dropout(scores.softmax(-1), rate, row_keys) @ value
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)
        causal = mask is None and query.shape[2] > 1
        return F.scaled_dot_product_attention(
            query, key, value, mask, rate, is_causal=causal, enable_gqa=group > 1
        )
