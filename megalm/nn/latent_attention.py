"""Multi-head latent attention (MLA), from DeepSeek-V2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.attention import SelfAttention
from megalm.nn.context import LayerContext
from megalm.nn.position_schemes import POSITION_SCHEMES
from megalm.nn.projections import ReplicatedLinear, input_projection

_LATENT_EPS = 1e-6  # DeepSeek's, whatever its other norms have.


class LatentAttention(SelfAttention):
    """All heads' keys and values are computed from one small latent vector, and only that is cached.

    A head's query and key have a part without RoPE, followed by a part with it. All heads share the key's RoPE part.
    The down projections are replicated on the tensor ranks, and the up projections are sharded by head.
    """

    takes_sequence_shards = False

    def _add_input_projections(self, config: ModelConfig) -> None:
        assert config.kv_lora_rank is not None
        self.latent_size, self.rope_size = config.kv_lora_rank, config.rope_width
        self.plain_size = self.head_size - self.rope_size
        self.query_down = self.query_latent_norm = None
        if rank := config.q_lora_rank:
            self.query_down = ReplicatedLinear(config.hidden, rank, config.has_attention_bias)
            self.query_latent_norm = nn.RMSNorm(rank, _LATENT_EPS)
        self.query_up = input_projection(config, self.query_width, False, inputs=rank)
        self.kv_down = ReplicatedLinear(
            config.hidden, self.latent_size + self.rope_size, config.has_attention_bias
        )
        self.kv_latent_norm = nn.RMSNorm(self.latent_size, _LATENT_EPS)
        kv_width = config.heads * (self.plain_size + self.value_size)
        self.kv_up = input_projection(config, kv_width, False, inputs=self.latent_size)
        self.positions = POSITION_SCHEMES[config.positions].attention_module(config)

    def _ungated_heads(self, x: Tensor, ctx: LayerContext) -> Tensor:
        assert self.positions is not None
        query_input = x
        if self.query_down is not None and self.query_latent_norm is not None:
            query_input = self.query_latent_norm(self.query_down(x))
        # RoPE rotates a head's first features, so its part moves to the front of both queries and keys.
        query = self.query_up(query_input).unflatten(-1, (self.local_heads, -1)).roll(self.rope_size, -1)
        latent, rope_key = self.kv_down(x).split([self.latent_size, self.rope_size], -1)
        latent = self.kv_latent_norm(latent)  # [batch, seq, latent]
        if ctx.cache is not None:
            return self._heads_with_cache(query.transpose(1, 2), latent, rope_key, ctx)

        key, value = self._expand(latent, mpu.copy_to_model_parallel_region(rope_key))
        parts = ctx.sharding.to_heads(self._padded(query, key, value))
        query, key, value = (part.transpose(1, 2) for part in parts)
        query, key, mask = self.positions(query, key, ctx)
        return self._unpadded(self.attend(query, key, value, mask, ctx), 0, self.value_size).flatten(2)

    def _expand(self, latent: Tensor, rope_key: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values, as [batch, seq, heads, size]."""
        by_head = self.kv_up(latent).unflatten(-1, (self.local_heads, -1))
        plain_key, value = by_head.split([self.plain_size, self.value_size], -1)
        return torch.cat([rope_key.unsqueeze(2).expand(-1, -1, self.local_heads, -1), plain_key], -1), value

    def _padded(self, *parts: Tensor) -> list[Tensor]:
        """The fused kernels need queries, keys and values of one size. Zeros change neither scores nor sums."""
        size = max(self.head_size, self.value_size)
        return [part if part.shape[-1] == size else F.pad(part, (0, size - part.shape[-1])) for part in parts]

    def _unpadded(self, attended: Tensor, start: int, size: int) -> Tensor:
        return attended.unflatten(-1, (self.local_heads, -1))[..., start : start + size]

    def _heads_with_cache(self, query: Tensor, latent: Tensor, rope_key: Tensor, ctx: LayerContext) -> Tensor:
        assert ctx.cache is not None and self.positions is not None
        query, rope_key, mask = self.positions(query, rope_key.unsqueeze(1), ctx)
        new = torch.cat([rope_key, latent.unsqueeze(1)], -1)  # [batch, 1, seq, rope + latent]
        (cached,), mask = ctx.cache.extend_all([new], mask)
        if query.shape[2] > 1:
            key, value = self._expand(cached[:, 0, :, self.rope_size :], cached[:, 0, :, : self.rope_size])
            query, key, value = self._padded(query, key.transpose(1, 2), value.transpose(1, 2))
            return self._unpadded(self.attend(query, key, value, mask, ctx), 0, self.value_size).flatten(2)

        # For one token it is cheaper to apply the up projection to the query and to the result. All heads then
        # attend to the cache itself, as in multi-query attention.
        by_head = self.kv_up.weight.to(query.dtype).unflatten(0, (self.local_heads, -1))
        key_up, value_up = by_head.split([self.plain_size, self.value_size], 1)
        rope_query, plain_query = query.split([self.rope_size, self.plain_size], -1)
        query = torch.cat([rope_query, torch.einsum("bhsp,hpl->bhsl", plain_query, key_up)], -1)
        attended = self._unpadded(
            self.attend(query, cached, cached, mask, ctx), self.rope_size, self.latent_size
        )
        return torch.einsum("bshl,hvl->bshv", attended, value_up).flatten(2)

    def row_factors(self, score_factors: Tensor) -> dict[str, Tensor]:
        """The keys' RoPE part is shared by all heads, so there the query takes the whole factor."""
        whole, root = score_factors.unsqueeze(1), score_factors.sqrt().unsqueeze(1)
        plain, ones = root.expand(-1, self.plain_size), torch.ones_like(root).expand(-1, self.value_size)
        return {
            "query_up": torch.cat([plain, whole.expand(-1, self.rope_size)], 1).flatten(),
            "kv_up": torch.cat([plain, ones], 1).flatten(),
        }
