"""Causal self-attention. Each rank of a tensor group computes its own heads."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig


class SelfAttention(nn.Module):
    """With `keyed_dropout` the mask is the same on any layout. Without it, the fused kernel draws its own."""

    def __init__(self, config: ModelConfig, keyed_dropout: bool = True) -> None:
        super().__init__()
        width = config.hidden
        self.head_size = mpu.divide(width, config.heads)
        self.local_heads = mpu.divide(config.heads, mpu.get_model_parallel_world_size())
        self.first_head = mpu.get_model_parallel_rank() * self.local_heads
        self.rate = config.attention_rate
        self.keyed_dropout = keyed_dropout
        parts = {"query": width, "key": width, "value": width}
        self.qkv = mpu.ColumnParallelLinear(width, 3 * width, config.bias, gather_output=False, parts=parts)
        self.output = mpu.RowParallelLinear(width, width, config.bias, input_is_parallel=True)

    def forward(self, x: Tensor, mask: Tensor | None, keys: Tensor | None) -> Tensor:
        """`mask` [batch, 1, seq, seq] is true where a query sees a key. By default it is causal."""
        qkv = self.qkv(x).unflatten(-1, (3, self.local_heads, self.head_size))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))  # [batch, heads, seq, head size]
        if keys is not None and self.rate and self.keyed_dropout:
            context = self._attend_with_keyed_dropout(query, key, value, mask, keys)
        else:
            rate = 0.0 if keys is None else self.rate
            context = F.scaled_dot_product_attention(query, key, value, mask, rate, is_causal=mask is None)
        return self.output(context.transpose(1, 2).flatten(2))

    def _attend_with_keyed_dropout(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keys: Tensor
    ) -> Tensor:
        length = query.shape[2]
        if mask is None:
            mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
        scores = (query * self.head_size**-0.5) @ key.transpose(2, 3)  # [batch, heads, seq, seq]
        scores += scores.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
        row_keys = mpu.index_keys(mpu.index_keys(keys, self.local_heads, self.first_head), length)
        return mpu.keyed_dropout(scores.softmax(-1), self.rate, row_keys) @ value


def document_mask(documents: Tensor) -> Tensor:
    """A causal mask [batch, 1, seq, seq] that keeps each token within its document's number [batch, seq]."""
    return (documents.unsqueeze(2) == documents.unsqueeze(1)).tril().unsqueeze(1)
