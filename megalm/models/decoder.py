"""The decoder-only transformer."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.models.base import Transformer
from megalm.models.stack import Pass, Stack
from megalm.nn import Block, Cache, Documents, Embedding, Notes, View

_IGNORED = -100


def up_to_the_last(wanted: Tensor) -> Tensor:
    """Of [batch, seq]: true for each token that is `wanted` or comes before one. The rest is padding."""
    return wanted.flip(1).cumsum(1).flip(1) > 0


class Decoder(Transformer, Stack):
    """GPT-2, Llama or Transformer-XL."""

    def _add_layers(self) -> None:
        config = self.config
        self.embedding = Embedding(config)
        self._add_stack(config, "decoder", self.keyed_attention_dropout)
        self.domain_classifier = nn.Linear(config.hidden, config.domains, False) if config.domains else None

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
        cache: Cache | None = None,
        memory: Sequence[Tensor] | None = None,
        notes: Notes | None = None,
        head: Callable[[Any, Tensor], Any] | None = None,
        extend_view: Callable[[View, Tensor], View] | None = None,
        stage: int = 0,
        received: Mapping[str, Tensor] | None = None,
    ) -> Any:
        """Logits [batch, seq, vocab] or, given `labels` [batch, seq], the summed loss. A label of -100 has none.

        mask: [batch, 1, seq, keys], true where a query sees a key, or the packed documents. By default causal.
        keys, step_key: decide the dropout of each sample [batch], and that which all samples share.
        select: an index into [batch, seq], for the outputs that are wanted.
        cache: the tokens follow those in it, and join them.
        memory: each layer's earlier inputs [batch, length, hidden], as `empty_memory` begins them. The result
            is then a pair, with the memory for the next segment.
        notes: where the layers leave what further loss terms need.
        head: gives the result from this model and its final states. Sharded parameters are whole only in here.
        extend_view: adds to the blocks' view, given the positions.
        stage, received: in a pipeline, the stage to run and what the one before has returned. See `stage_inputs`.

        The ranks of a context group all get the whole batch, and each gives the result for its stretch.
        """
        config, device, length = self.config, tokens.device, tokens.shape[1]
        layers, split = self.own_layers(self.stages[stage]), self._split_of_pass(labels)
        keys = self._dropout_keys(keys, tokens.shape[:1], device)
        key_count = length + (memory[0].shape[1] if memory else 0)
        if cache is not None:
            if stage + mpu.get_pipeline_parallel_world_size() < len(self.stages) > 1:
                cache = copy.copy(cache)  # This rank's last stage will count these tokens.
            positions, mask = cache.advance(length, device, config.attention_span)
            key_count = cache.length
        elif positions is None:
            positions = self._positions(length, device)
        if memory is not None and config.positions != "relative":
            raise ValueError(f"Memory needs relative positions, and the model's are {config.positions}")
        own = Pass(keys, self._dropout_keys(step_key, (), device), notes, cache, memory)
        self._take_up_notes(notes, received or {})
        if received and layers.start:
            x = received["states"]
        else:  # [batch, seq, hidden]
            x = self.embedding(self.embedding.vectors(split.of_context(tokens)), positions, keys, split)
        bounds = None
        if isinstance(mask, Documents):
            mask, bounds = (None, mask.bounds()) if self._takes_bounds(x, keys) else (mask.mask(), None)
        view = self.embedding.positions.view(positions, key_count, mask, own.step_key)
        view = view._replace(split=split, bounds=bounds)
        if config.experts or config.adaptor_experts:
            real = None if labels is None else up_to_the_last(labels != _IGNORED)
            view = view._replace(
                real=real, dropless=not self.training, expert_shape=self._expert_shape(tokens)
            )
        x = self.run_stack(
            self._run_blocks, layers, x, extend_view(view, positions) if extend_view else view, own
        )
        if layers.stop < config.layers:
            return {"states": x, **self._noted_so_far(notes, tokens)}
        hidden = split.gather(self.final_norm(x))[select] if split.tensor > 1 else self.final_norm(x[select])
        if head is not None:
            output = head(self, hidden)
        elif labels is None:
            output = self.embedding.logits(hidden)
        else:
            output = self.embedding.loss_sum(hidden, split.of_context(labels)[select], label_smoothing)
        if memory is None:
            return output
        joined = [
            torch.cat([old.to(x.dtype), new], 1)
            for old, new in zip(memory, [*own.inputs.values(), x.detach()], strict=False)
        ]
        return output, [states[:, max(0, states.shape[1] - (config.memory or 0)) :] for states in joined]

    def _takes_bounds(self, x: Tensor, keys: Tensor | None) -> bool:
        return not self.embedding.positions.reads_mask and all(
            block.attention.takes_bounds(x, keys is not None)
            for block in self.blocks
            if isinstance(block, Block)
        )

    def stage_inputs(
        self, stage: int, dtype: torch.dtype, tokens: Tensor, *_: Any, labels: Tensor | None = None, **__: Any
    ) -> dict[str, Tensor]:
        """Room for what a call with these arguments has `received`, where states are of `dtype`."""
        split = self._split_of_pass(labels)
        return {
            "states": self._room(tokens, split.context * split.tensor, dtype),
            **self._noted_so_far(None, tokens),
        }

    def _room(self, tokens: Tensor, stretches: int, dtype: torch.dtype) -> Tensor:
        return tokens.new_empty(len(tokens), tokens.shape[1] // stretches, self.config.hidden, dtype=dtype)

    def _noted_so_far(self, notes: Notes | None, tokens: Tensor) -> dict[str, Tensor]:
        """The sums of the notes that a loss term adds up over all layers."""
        config = self.config
        shapes = {"balance": tokens.shape[:1]} if config.experts or config.adaptor_experts else {}
        shapes |= {"gates": tokens.shape[:0]} if config.head_gates or config.ffn_gates else {}
        noted = {} if notes is None else notes.kinds
        return {
            kind: sum(noted.get(kind, {}).values(), tokens.new_zeros(shape, dtype=torch.float32))
            for kind, shape in shapes.items()
        }

    @staticmethod
    def _take_up_notes(notes: Notes | None, received: Mapping[str, Tensor]) -> None:
        for kind in ("balance", "gates"):
            if notes is not None and kind in received:
                notes.add(kind, "earlier stages", received[kind].float())

    def empty_memory(self, batch: int, device: torch.device) -> list[Tensor]:
        return [torch.zeros(batch, 0, self.config.hidden, device=device)] * self.config.layers

    def flops_per_token(self, seq_len: int) -> int:
        """Of the matrix products of a forward and backward pass, counted as in the PaLM paper."""
        config = self.config
        matrices = 0.0
        for name, shape in self.shapes.items():
            if shape[1:] and "blocks." in name and not re.search("relative|prompt_params", name):
                stack = config.encoder if name.startswith("encoder.") else config
                uses = stack.layers / len(set(stack.tying) or range(stack.layers))
                matrices += math.prod(shape) * uses * (2 / config.experts if ".experts." in name else 1)
        attentions = 2 * config.layers + config.encoder.layers if config.has_encoder else config.layers
        scores = 2 * attentions * config.heads * config.head_width * (seq_len + (config.memory or 0))
        return 6 * round(
            matrices + scores + (config.embedding_rank or config.hidden) * self.embedding.vocab_size
        )


class GPT2Model(Decoder):
    """The decoder with Megatron's call: (input_ids, position_ids, attention_mask, *mems) to (logits, *mems).

    The mems are each layer's last inputs, and then the last outputs. A mask's columns end with the input's.
    """

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *mems: Tensor,
    ) -> tuple[Tensor, ...]:
        key_count, mask = input_ids.shape[1] + (mems[0].shape[1] if mems else 0), None
        if attention_mask is not None:
            mask = F.pad(attention_mask == 1, (key_count - attention_mask.shape[-1], 0), value=True)
        if not (self.config.memory or mems):
            return (super().forward(input_ids, position_ids, mask),)
        empty = self.empty_memory(len(input_ids), input_ids.device)
        logits, memory = super().forward(input_ids, position_ids, mask, memory=mems or [*empty, empty[0]])
        return logits, *memory
