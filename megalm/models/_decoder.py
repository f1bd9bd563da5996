"""The decoder-only transformer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.models._base import Transformer
from megalm.nn import Block, Cache, Embedding, View, final_norm


class Decoder(Transformer):
    """GPT-2, Llama or Transformer-XL."""

    def _add_layers(self) -> None:
        config = self.config
        self.embedding = Embedding(config)
        self.blocks = nn.ModuleList(
            Block(config, self.keyed_attention_dropout, cross=config.has_encoder)
            for _ in range(config.layers)
        )
        self.final_norm = final_norm(config)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
        keys: Tensor | None = None,
        step_key: Tensor | None = None,
        select: Any = ...,
        cache: Cache | None = None,
        memory: Sequence[Tensor] | None = None,
        source: tuple[Tensor, Tensor] | None = None,
    ) -> Any:
        """Logits [batch, seq, vocab] or, given `labels` [batch, seq], the summed loss. A label of -100 has none.

        mask: [batch, 1, seq, keys], true where a query sees a key. By default it is causal.
        keys, step_key: decide the dropout of each sample [batch], and that which all samples share.
        select: an index into [batch, seq], for the outputs that are wanted.
        cache: the tokens follow those in it, and join them.
        memory: each layer's earlier inputs [batch, length, hidden], as `empty_memory` begins them. The result
            is then a pair, with the memory for the next segment.
        source: an encoder's states, and the mask of the attention over them.
        """
        config, device, length = self.config, tokens.device, tokens.shape[1]
        keys = self._dropout_keys(keys, tokens.shape[:1], device)
        key_count = length + (memory[0].shape[1] if memory else 0)
        if cache is not None:
            positions, mask = cache.advance(length, device, config.attention_span)
            key_count = cache.length
        elif positions is None:
            positions = self._positions(length, device)
        if config.positions == "relative":
            step_key = self._dropout_keys(step_key, (), device)
        elif memory is not None:
            raise ValueError(f"Memory needs relative positions, and the model's are {config.positions}")
        inputs: dict[int, Tensor] = {}

        def run_block(number: int, x: Tensor, view: View) -> Tensor:
            if memory is not None:
                inputs[number] = x.detach()[:, max(0, length - (config.memory or 0)) :].clone()
                view = view._replace(memory=memory[number])
            own_keys = None if keys is None else mpu.fold_keys(keys, number + 1)
            return self.blocks[number](x, view, own_keys, cache and cache.layers[number])

        x = self.embedding(self.embedding.vectors(tokens), positions, keys)  # [batch, seq, hidden]
        view = self.embedding.positions.view(positions, key_count, mask, step_key)
        if source is not None:
            view = view._replace(source=source[0], source_mask=source[1])
        x = self._run_blocks(config.layers, run_block, x, view)
        hidden = self.final_norm(x[select])
        if labels is None:
            output = self.embedding.logits(hidden)
        else:
            output = self.embedding.loss_sum(hidden, labels[select], label_smoothing)
        if memory is None:
            return output
        joined = [
            torch.cat([old.to(x.dtype), new], 1)
            for old, new in zip(memory, [*inputs.values(), x.detach()], strict=False)
        ]
        return output, [states[:, max(0, states.shape[1] - (config.memory or 0)) :] for states in joined]

    def empty_memory(self, batch: int, device: torch.device) -> list[Tensor]:
        return [torch.zeros(batch, 0, self.config.hidden, device=device)] * self.config.layers

    def flops_per_token(self, seq_len: int) -> int:
        """Of the matrix products of a forward and backward pass, counted as in the PaLM paper."""
        config = self.config
        per_token = [
            shape for name, shape in self.shapes.items() if "blocks." in name and "relative" not in name
        ]
        matrices = sum(math.prod(shape) for shape in per_token if shape[1:])
        attentions = 2 * config.layers + config.encoder.layers if config.has_encoder else config.layers
        scores = 2 * attentions * config.heads * config.head_width * (seq_len + (config.memory or 0))
        return 6 * (matrices + scores + config.hidden * self.embedding.vocab_size)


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
