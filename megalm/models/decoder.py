"""The decoder-only transformer."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from data_utils.sampling import IGNORE_INDEX
from megalm.contracts import Stage
from megalm.models.base import Transformer
from megalm.models.multi_token import PredictionDepth, shifted
from megalm.models.part_checks import check_decoding
from megalm.models.stack import Stack
from megalm.models.transformer_xl import Memory
from megalm.nn import AttentionMask, AuxOutputs, LayerContext
from megalm.nn.attention_kernels import mask_for_documents, rows_as_documents
from megalm.nn.context import RoutingMetadata
from megalm.nn.embedding import Embedding
from megalm.nn.kv_cache import KVCache
from megalm.nn.masks import Documents, history_of


def not_padding(labels: Tensor) -> Tensor:
    """True for each position of `labels` [batch, seq] up to the row's last label. The rest is padding."""
    return (labels != IGNORE_INDEX).flip(1).cumsum(1).flip(1) > 0


class Decoder(Transformer, Stack):
    """A decoder-only language model, such as GPT-2, Llama or Transformer-XL."""

    embedding: Embedding

    def _add_layers(self) -> None:
        self.embedding = Embedding(self.config)
        self._add_stack(self.config, "decoder")
        self.mtp = nn.ModuleList(PredictionDepth(self.config) for _ in range(self.config.mtp_layers))
        self._must_check_decoding = self.config.has_registered_parts
        self._shortest_window = min(spec.window or math.inf for spec in self.specs)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | Documents | None = None,
        *,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
        keys: Tensor | None = None,
        step_key: Tensor | None = None,
        select: Any = ...,
        memory: Sequence[Tensor] | None = None,
        cache: KVCache | None = None,
        aux: AuxOutputs | None = None,
        head: Callable[[Any, Tensor], Any] | None = None,
        stage: Stage = Stage(),  # noqa: B008
    ) -> Any:
        """Return logits [batch, seq, vocab] or, given `labels` [batch, seq], the summed loss. -100 is no label.

        mask: [batch, 1, seq, keys], true where a query sees a key, or the packed documents. By default it is causal.
        keys, step_key: the RNG keys for dropout, one for each sample [batch] and one that all samples share.
        select: an index into [batch, seq] that picks the outputs to compute.
        memory: Transformer-XL's, which starts as `empty_memory`. The result is then a pair, with the next memory.
        cache: the KV cache of the tokens before these.
        aux: collects what the layers report to loss terms.
        head: replaces the output head. It gets this model, whose parameters FSDP has gathered, and the final states.
        stage: the pipeline stage to run. Any but the last returns what the next one receives.

        Every context-parallel rank gets the whole batch, and returns the result for its sequence shard.
        """
        layers = self.own_layers(self.stages[stage.number])
        ctx = self._context(tokens, labels, keys, step_key, aux, stage)
        key_count = tokens.shape[1] + (memory[0].shape[1] if memory else 0)
        if cache is not None:
            cache = self._cache_for_stage(cache, stage)
            positions, mask = cache.advance(tokens.shape[1], tokens.device, self.config.attention_span)
            key_count = cache.length
        elif positions is None:
            positions = self._positions(tokens.shape[1], tokens.device)

        x = stage.received.get("states")  # [batch, seq, hidden]
        if x is None:
            x = self.embedding(self.embedding.look_up(ctx.sharding.context_shard(tokens)), positions, ctx)
        ctx = self._with_attention(ctx, x, positions, key_count, mask, stage)
        recorder = None if memory is None else self._memory_hook(memory)
        hooks = self.hooks if recorder is None else [*self.hooks, recorder]
        x = self.run_layers(self._run_blocks, layers, x, ctx, hooks, cache)
        if layers.stop < self.config.layers:
            return {"states": x, **self._aux_totals(aux, tokens)}

        if aux is not None and "mtp" in aux.kinds:
            self._predict_further(tokens, x, ctx)
        sharded = ctx.sharding.tensor > 1
        hidden = ctx.sharding.gather(self.final_norm(x))[select] if sharded else self.final_norm(x[select])
        if head is not None:
            output = head(self, hidden)
        elif labels is None:
            output = self.embedding.logits(hidden)
        else:
            local_labels = ctx.sharding.context_shard(labels)[select]
            output = self.embedding.loss_sum(hidden, local_labels, label_smoothing)
        return output if recorder is None else (output, recorder.for_next_segment(x))

    def _predict_further(self, tokens: Tensor, x: Tensor, ctx: LayerContext) -> None:
        """Report the final states of each depth of multi-token prediction, from 1, as the aux output "mtp"."""
        sharding = ctx.sharding
        for depth, joiner in enumerate(self.mtp.children(), 1):
            ahead = self.embedding.look_up(sharding.context_shard(shifted(tokens, depth, 0)))
            x = joiner(sharding.scatter(ahead), x)
            x = self.run_extra_layer(self._run_blocks, self.config.layers + depth - 1, x, ctx)
            ctx.report("mtp", depth, sharding.gather(joiner.get_submodule("output_norm")(x)))

    def _context(
        self,
        tokens: Tensor,
        labels: Tensor | None,
        keys: Tensor | None,
        step_key: Tensor | None,
        aux: AuxOutputs | None,
        stage: Stage,
    ) -> LayerContext:
        self._receive_aux_totals(aux, stage.received)
        ctx = LayerContext(
            sharding=self._sharding_of_pass(labels),
            keys=self._dropout_keys(keys, tokens.shape[:1], tokens.device),
            step_key=self._dropout_keys(step_key, (), tokens.device),
            aux=aux,
        )
        if not (self.routes_tokens or (aux is not None and "largest_scores" in aux.kinds)):
            return ctx
        is_token = None if labels is None else not_padding(labels)
        return ctx._replace(routing=RoutingMetadata(is_token, dropless=not self.training))

    def _with_attention(
        self,
        ctx: LayerContext,
        x: Tensor,
        positions: Tensor,
        key_count: int,
        mask: Tensor | Documents | None,
        stage: Stage,
    ) -> LayerContext:
        """Add what all layers' attention shares: the mask, the position tables and any encoder's states."""
        positions = ctx.sharding.attention_shard(positions)
        if isinstance(mask, Documents) and ctx.sharding.all_gather > 1:
            described = AttentionMask(documents=mask)
        elif isinstance(mask, Documents):
            is_plain = not (self.config.attention_sinks or self.config.attention_softcap)
            described = mask_for_documents(mask, x, self.config.head_width, is_plain)
        else:
            described = AttentionMask(mask)
        metadata = self.embedding.positions.metadata(positions, key_count, described, ctx.step_key)
        if self._shortest_window < key_count == positions.shape[1] and metadata.mask.uses_only():
            documents = rows_as_documents(x, key_count, self.config.head_width)
            metadata = metadata._replace(window_documents=documents)
        if self.config.linear_attention:
            metadata = metadata._replace(history=history_of(mask))
        ctx = ctx._replace(attention=metadata)
        if (source := stage.received.get("source")) is not None:
            ctx = ctx.with_attention(encoder_states=source, encoder_mask=stage.received["mask"])
        for hook in self.hooks:
            ctx = hook.before_stack(positions, ctx)
        return ctx

    def _cache_for_stage(self, cache: KVCache, stage: Stage) -> KVCache:
        if self._must_check_decoding:
            check_decoding(self)
            self._must_check_decoding = False
        # Of a rank's interleaved stages, only the last may advance the counters. The copy shares the layers' buffers.
        runs_again = len(self.stages) > stage.number + mpu.get_pipeline_parallel_world_size()
        return copy.copy(cache) if runs_again else cache

    def _memory_hook(self, memory: Sequence[Tensor]) -> Memory:
        if self.config.positions != "relative":
            raise ValueError(f"Memory needs relative positions, and the model's are {self.config.positions}")
        return Memory(memory, self.config.memory or 0)

    def empty_memory(self, batch: int, device: torch.device) -> list[Tensor]:
        """The Transformer-XL memory before the first segment, to pass as `memory`."""
        return [torch.zeros(batch, 0, self.config.hidden, device=device)] * self.config.layers

    def stage_inputs(
        self, stage: int, dtype: torch.dtype, tokens: Tensor, *_: Any, labels: Tensor | None = None, **__: Any
    ) -> dict[str, Tensor]:
        """Allocate a pipeline stage's receive buffers, for a call of the model with these arguments."""
        sharding = self._sharding_of_pass(labels)
        states = self._empty_states(tokens, sharding.context * sharding.tensor, dtype)
        return {"states": states, **self._aux_totals(None, tokens)}

    def _empty_states(self, tokens: Tensor, shards: int, dtype: torch.dtype) -> Tensor:
        return tokens.new_empty(len(tokens), tokens.shape[1] // shards, self.config.hidden, dtype=dtype)

    def flops_per_token(self, seq_len: int) -> int:
        """The matmul FLOPs of a forward and backward pass, counted as in the PaLM paper."""
        config = self.config
        keys = seq_len + (config.memory or 0)
        attention = 0
        for stack in self.stacks():
            for spec, number in zip(stack.specs, stack.block_numbers, strict=True):
                for name, sublayer in stack.own_blocks()[number].sublayers().items():
                    window = spec.window if name == "attention" else None
                    attention += sublayer.extra_flops(min(keys, window or keys))
        head = (config.embedding_rank or config.hidden) * self.embedding.vocab_size
        further = config.mtp_layers * (head + 2 * config.hidden**2)
        return 6 * round(self._weights_per_token + head + further) + 3 * attention


class GPT2Model(Decoder):
    """The decoder with Megatron-LM's call signature."""

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *mems: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return (logits, *mems). The mems are each layer's latest inputs, followed by the latest outputs.

        The last columns of `attention_mask` belong to the input, and any before them to the mems.
        """
        key_count, mask = input_ids.shape[1] + (mems[0].shape[1] if mems else 0), None
        if attention_mask is not None:
            mask = F.pad(attention_mask == 1, (key_count - attention_mask.shape[-1], 0), value=True)
        if not (self.config.memory or mems):
            return (super().forward(input_ids, position_ids, mask),)
        empty = self.empty_memory(len(input_ids), input_ids.device)
        logits, memory = super().forward(input_ids, position_ids, mask, memory=mems or [*empty, empty[0]])
        return logits, *memory
