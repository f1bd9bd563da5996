"""The pre-norm transformer block."""

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._attention import SelfAttention
from megalm.nn._cache import LayerCache
from megalm.nn._dropout import hidden_dropout
from megalm.nn._feed_forward import FeedForward
from megalm.nn._norms import make_norm
from megalm.nn._view import View

# The places where a block draws dropout. Renumbering them changes every run.
_PROBABILITIES, _ATTENTION_OUTPUT, _FEED_FORWARD_OUTPUT = range(3)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, keyed_attention_dropout: bool = True) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = SelfAttention(config, keyed_attention_dropout)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        self.rate = config.hidden_rate

    def forward(
        self, x: Tensor, view: View, keys: Tensor | None = None, cache: LayerCache | None = None
    ) -> Tensor:
        """`x` is [batch, seq, hidden]. `keys` [batch] are this block's own, so that all blocks compile as one."""
        attention_keys = None if keys is None else mpu.fold_keys(keys, _PROBABILITIES)
        seen = x if view.memory is None else torch.cat([view.memory.to(x.dtype), x], 1)
        update = self.attention(self.attention_norm(seen), view, attention_keys, cache)
        x = x + hidden_dropout(update, self.rate, keys, _ATTENTION_OUTPUT)
        update = self.feed_forward(self.feed_forward_norm(x))
        return x + hidden_dropout(update, self.rate, keys, _FEED_FORWARD_OUTPUT)
