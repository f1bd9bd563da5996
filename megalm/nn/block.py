"""The transformer block."""

import torch
from torch import Tensor, nn

from megalm.config import ModelConfig
from megalm.nn.attention import CrossAttention, SelfAttention
from megalm.nn.dropout import Site, hidden_dropout
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View
from megalm.nn.mlp import FeedForward
from megalm.nn.moe import Experts
from megalm.nn.norms import make_norm


class Block(nn.Module):
    """Self-attention, `cross` attention if asked, and a feed-forward layer. Each is called as the block is."""

    def __init__(
        self, config: ModelConfig, keyed_attention_dropout: bool = True, cross: bool = False
    ) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = SelfAttention(config, keyed_attention_dropout)
        self.sites = {"attention": Site.ATTENTION_OUTPUT}  # By the name of each sublayer, in order.
        if cross:
            self.cross_attention_norm = make_norm(config)
            self.cross_attention = CrossAttention(config, keyed_attention_dropout)
            self.sites["cross_attention"] = Site.CROSS_OUTPUT
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = Experts(config) if config.experts else FeedForward(config)
        self.sites["feed_forward"] = Site.FEED_FORWARD_OUTPUT
        self.rate = config.hidden_rate
        self.post_norm = config.post_norm

    def forward(
        self, x: Tensor, view: View, keys: Tensor | None = None, cache: LayerCache | None = None
    ) -> Tensor:
        """`x` is [batch, seq, hidden]. `keys` [batch] are this block's own, so that all blocks compile as one."""
        seen = x if view.memory is None else torch.cat([view.memory.to(x.dtype), x], 1)
        for name, site in self.sites.items():
            sublayer, norm = getattr(self, name), getattr(self, f"{name}_norm")
            update = sublayer(seen if self.post_norm else norm(seen), view, keys, cache)
            x = x + hidden_dropout(update, self.rate, keys, site, view.split.place)
            seen = x = norm(x) if self.post_norm else x
        return x
