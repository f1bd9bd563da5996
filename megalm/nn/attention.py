"""Multi-head attention with GQA. Tensor ranks shard the heads, and context ranks the heads or the queries."""

import math
import operator
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.attention_kernels import fused_attention
from megalm.nn.block import LayerSpec
from megalm.nn.chunk_kernels import ChunkOptions
from megalm.nn.context import LayerContext
from megalm.nn.dropout import RngStream
from megalm.nn.gathered_attention import gathered_attention, largest_gathered_scores
from megalm.nn.initializers import ZEROS
from megalm.nn.masks import AttentionMask
from megalm.nn.norms import HeadNorm, ProjectionNorm
from megalm.nn.position_schemes import POSITION_SCHEMES
from megalm.nn.projections import ShardedTensor, input_projection, output_projection
from megalm.nn.score_kernels import Softmax, attention_probabilities, largest_scores
from megalm.nn.sequence_sharding import SequenceSharding
from megalm.nn.sublayer import Sublayer


def _projection_norm(config: ModelConfig, **widths: int) -> nn.Module:
    return ProjectionNorm(config, widths) if config.qk_norm == "projection" else nn.Identity()


class Attention(Sublayer):
    """What self-attention and cross-attention share."""

    takes_sequence_shards = True
    dropout_stream: int
    keyed_dropout = True  # If false, the fused kernel draws the dropout, which then depends on the layout.
    prefers_cudnn = False  # Set where cuDNN has the GPU's fastest kernel, and training keeps to one shape.

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        tensor_ranks = mpu.get_model_parallel_world_size()
        self.head_size, self.value_size = config.head_width, config.value_width
        self.output_width = config.heads * self.value_size
        self.query_width = config.heads * self.head_size
        self.kv_width = config.kv_head_count * self.head_size
        self.local_heads = mpu.divide(config.heads, tensor_ranks)
        self.local_kv_heads = mpu.divide(config.kv_head_count, tensor_ranks)
        self.first_head = mpu.get_model_parallel_rank() * self.local_heads
        self.dropout_p = config.attention_dropout_p
        self.scale = config.score_scale
        self._add_input_projections(config)
        self.query_norm = HeadNorm(config) if config.qk_norm is True else nn.Identity()
        self.key_norm = HeadNorm(config) if config.qk_norm is True else nn.Identity()
        self.output = output_projection(config, self.output_width, config.has_attention_bias)

    def _add_input_projections(self, config: ModelConfig) -> None:
        raise NotImplementedError

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        heads = self._before_output(self.heads(x, ctx), ctx)
        return self._project(self.output, ("output",), heads, ctx.sharding).view_as(x)

    def heads(self, x: Tensor, ctx: LayerContext) -> Tensor:
        """The result before the output projection, as [batch, seq, local heads x head size]."""
        raise NotImplementedError

    def extra_flops(self, keys: int) -> int:
        """One token's forward FLOPs for its scores over `keys` keys, and for the weighted sum of the values."""
        return 2 * (self.query_width + self.output_width) * keys

    def _softmax(self, ctx: LayerContext) -> Softmax:
        return Softmax()

    def _before_softmax(self, query: Tensor, key: Tensor, mask: AttentionMask, ctx: LayerContext) -> None:
        pass

    def _project(
        self, linear: nn.Module, parts: tuple[str, ...], x: Tensor, sharding: SequenceSharding
    ) -> Tensor:
        y = linear(x, sequence_parallel=sharding.tensor > 1)
        for hook in self.hooks:
            y = hook.after_projection(parts, x, y)
        return y

    def _split_heads(self, projected: Tensor, counts: list[int], sharding: SequenceSharding) -> list[Tensor]:
        """Cut a fused projection into parts of `counts` heads, each [batch, heads, seq, head size]."""
        parts: Sequence[Tensor] = projected.unflatten(-1, (-1, self.head_size)).split(counts, 2)
        if sharding.head_shards > 1:
            # Context ranks whose queries share a KV head each need a copy of it. `index` makes plain integers of
            # torch.compile's symbolic ones, which `gcd` does not take.
            ranks = operator.index(sharding.head_shards)
            repeats = [ranks // math.gcd(operator.index(count), ranks) for count in counts]
            parts = [
                part if n == 1 else part.repeat_interleave(n, 2)
                for part, n in zip(parts, repeats, strict=True)
            ]
        return [part.transpose(1, 2) for part in sharding.to_heads(parts)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, ctx: LayerContext
    ) -> Tensor:
        """Softmax attention under `mask`, with dropout, from [batch, heads, seq, head size] to the shape of `heads`."""
        for hook in self.hooks:
            key, value, mask = hook.before_scores(query, key, value, mask, ctx)
        dense = mask.dense
        if dense is not None and dense.dim() == 4 and dense.shape[1] > 1:  # It has a bias for each head.
            mask = mask._replace(dense=ctx.sharding.local_heads(dense, 1))

        self._before_softmax(query, key, mask, ctx)
        if (ranks := ctx.sharding.all_gather) > 1:
            options = self._chunk_options(query, mask, ctx)
            query, key, value = (part.transpose(1, 2) for part in (query, key, value))
            return ctx.sharding.to_tokens(gathered_attention(query, key, value, ranks, options).flatten(2))

        def run(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return self._softmax_attention(query, key, value, mask, ctx).transpose(1, 2).flatten(2)

        # Only these cases save the scores for the backward pass. The fused kernels recompute them anyway.
        has_keyed_dropout = ctx.keys is not None and self.dropout_p and self.keyed_dropout
        is_unfused = has_keyed_dropout or (query.is_cpu and not self._softmax(ctx).is_plain)
        if is_unfused or (dense is not None and dense.requires_grad):
            attended = self.recomputed(run, query, key, value, draws=not self.keyed_dropout)
        else:
            attended = run(query, key, value)
        return ctx.sharding.to_tokens(attended)

    def _softmax_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, ctx: LayerContext
    ) -> Tensor:
        dropout_p = 0.0 if ctx.keys is None else self.dropout_p
        # The CPU's fused kernel is slow on sentences, whose scores take no more memory than their queries anyway.
        is_short = query.is_cpu and query.requires_grad and key.shape[2] <= self.head_size
        unfused = self.keyed_dropout if dropout_p else is_short and mask.documents is None
        if not unfused:
            prefers_cudnn = self.prefers_cudnn and self.training
            return fused_attention(
                query, key, value, mask, dropout_p, self.scale, prefers_cudnn, self._softmax(ctx)
            )

        heads = query.shape[1]
        probabilities = attention_probabilities(query, key, mask, self.scale, self._softmax(ctx))
        if (head_keys := self._head_keys(heads, ctx)) is not None:
            query_keys = mpu.index_keys(head_keys, query.shape[2])
            probabilities = mpu.keyed_dropout(probabilities, dropout_p, query_keys)
        group = heads // value.shape[1]
        return probabilities @ (value.repeat_interleave(group, 1) if group > 1 else value)

    def _head_keys(self, heads: int, ctx: LayerContext) -> Tensor | None:
        """The RNG keys of this rank's `heads` for keyed dropout [batch, heads], or None if there is no dropout."""
        if ctx.keys is None or not self.dropout_p:
            return None
        first_head = self.first_head + ctx.sharding.head_rank * heads
        return mpu.index_keys(mpu.fold_keys(ctx.keys, self.dropout_stream), heads, first_head)

    def _chunk_options(self, query: Tensor, mask: AttentionMask, ctx: LayerContext) -> ChunkOptions:
        if not mask.uses_only("documents", "window"):
            raise ValueError("Context ranks that all-gather their keys cannot take a dense attention mask")
        (softcap, sinks), head_keys = self._softmax(ctx), self._head_keys(query.shape[1], ctx)
        starts = None if mask.documents is None else mask.documents.starts
        return ChunkOptions(
            starts, sinks, head_keys, mask.window or 0, self.scale, softcap or 0.0, self.dropout_p
        )


class SelfAttention(Attention):
    """Self-attention with GQA, QK-norm, the config's position scheme and a KV cache.

    A subclass usually overrides `heads`, `project_qkv` or `attend`, and inherits every parallel axis.
    """

    dropout_stream = RngStream.ATTENTION_PROBABILITIES

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__(config, spec)
        self.softcap = config.attention_softcap
        self.sinks = ShardedTensor(config.heads, ZEROS) if config.attention_sinks else None
        self.output_gate = None
        if config.attention_gate:
            self.output_gate = input_projection(config, self.output_width, config.has_qkv_bias)

    def _add_input_projections(self, config: ModelConfig) -> None:
        widths = {"query": self.query_width, "key": self.kv_width, "value": self.kv_width}
        self.qkv = input_projection(config, widths, config.has_qkv_bias)
        self.qkv_norm = _projection_norm(config, query_norm=self.query_width, key_norm=self.kv_width)
        self.positions = POSITION_SCHEMES[config.positions].attention_module(config)

    def project_qkv(self, x: Tensor, ctx: LayerContext) -> list[Tensor]:
        """This rank's query, key and value, each [batch, heads, seq, head size], before per-head QK-norm and RoPE."""
        projected = self._project(self.qkv, ("query", "key", "value"), x, ctx.sharding)
        counts = [self.local_heads, self.local_kv_heads, self.local_kv_heads]
        return self._split_heads(self.qkv_norm(projected), counts, ctx.sharding)

    def heads(self, x: Tensor, ctx: LayerContext) -> Tensor:
        """The result before the output projection, as [batch, seq, local heads x head size]."""
        heads = self._ungated_heads(x, ctx)
        if self.output_gate is None:
            return heads
        return heads * self.output_gate(x, sequence_parallel=ctx.sharding.tensor > 1).sigmoid()

    def _ungated_heads(self, x: Tensor, ctx: LayerContext) -> Tensor:
        query, key, value = self.project_qkv(x, ctx)
        query, key, mask = self.query_norm(query), self.key_norm(key), ctx.attention.mask
        if self.positions is not None:
            query, key, mask = self.positions(query, key, ctx)
        if ctx.cache is not None:
            key, value, mask = ctx.cache.extend(key, value, mask)
        return self.attend(query, key, value, mask, ctx)

    def _softmax(self, ctx: LayerContext) -> Softmax:
        return Softmax(
            self.softcap, None if self.sinks is None else ctx.sharding.local_heads(self.sinks(), 0)
        )

    def _before_softmax(self, query: Tensor, key: Tensor, mask: AttentionMask, ctx: LayerContext) -> None:
        """Report each head's largest logit as [batch, all heads], with -inf for the heads of other ranks."""
        if ctx.aux is None or "largest_scores" not in ctx.aux.kinds:
            return
        if (ranks := ctx.sharding.all_gather) > 1:
            options = self._chunk_options(query, mask, ctx)
            by_query = largest_gathered_scores(query.transpose(1, 2), key.transpose(1, 2), ranks, options).mT
        else:
            by_query = largest_scores(query, key, mask, self.scale)
        if (is_token := ctx.routing.is_token) is not None:
            by_query = by_query.masked_fill(~ctx.sharding.attention_shard(is_token).unsqueeze(1), -math.inf)
        before = self.first_head + ctx.sharding.head_rank * query.shape[1]
        after = self.query_width // self.head_size - before - query.shape[1]
        ctx.report(
            "largest_scores", "attention", F.pad(by_query.amax(2).float(), (before, after), value=-math.inf)
        )

    def row_factors(self, score_factors: Tensor) -> dict[str, Tensor]:
        """For QK-clip: the factors for the rows of each projection that multiply each head's scores by its factor."""
        if self.kv_width < self.query_width:  # Other heads use the same keys.
            return {"query": score_factors.repeat_interleave(self.head_size)}
        return dict.fromkeys(("query", "key"), score_factors.sqrt().repeat_interleave(self.head_size))


class CrossAttention(Attention):
    """Attention over the encoder's states. Consecutive rows of `x`, such as a beam's, may share one source row."""

    dropout_stream = RngStream.CROSS_ATTENTION_PROBABILITIES

    def _add_input_projections(self, config: ModelConfig) -> None:
        self.query = input_projection(config, {"query": self.query_width}, config.has_qkv_bias)
        self.key_value = input_projection(
            config, {"key": self.kv_width, "value": self.kv_width}, config.has_qkv_bias
        )
        self.query_projection_norm = _projection_norm(config, query_norm=self.query_width)
        self.key_projection_norm = _projection_norm(config, key_norm=self.kv_width)

    def heads(self, x: Tensor, ctx: LayerContext) -> Tensor:
        key, value = self._encoder_keys_and_values(ctx)
        projected = self.query_projection_norm(self._project(self.query, ("query",), x, ctx.sharding))
        by_source_row = projected.reshape(len(key), -1, projected.shape[2])
        (query,) = self._split_heads(by_source_row, [self.local_heads], ctx.sharding)
        return self.attend(self.query_norm(query), key, value, AttentionMask(ctx.attention.encoder_mask), ctx)

    def _encoder_keys_and_values(self, ctx: LayerContext) -> tuple[Tensor, Tensor]:
        if ctx.cache is not None and ctx.cache.source is not None:
            return ctx.cache.source
        states, sharding = ctx.attention.encoder_states, ctx.gathered().sharding
        assert states is not None
        projected = self.key_projection_norm(
            self._project(self.key_value, ("key", "value"), states, sharding)
        )
        key, value = self._split_heads(projected, [self.local_kv_heads] * 2, sharding)
        key = self.key_norm(key)
        if ctx.cache is not None:
            ctx.cache.source = key, value
        return key, value
