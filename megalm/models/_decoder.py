"""The decoder-only transformer."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn import Block, Embedding


class Decoder(nn.Module):
    """GPT-2, split over the tensor-parallel group. `Decoder.build` makes one with its initial weights.

    `recompute`, such as `mpu.checkpoint`, runs each block. `keyed_attention_dropout=False` lets a fused
    kernel draw that dropout from the RNG tracker, which is faster on a GPU but depends on the layout.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        recompute: Callable[..., Any] | None = None,
        keyed_attention_dropout: bool = True,
    ) -> None:
        super().__init__()
        self.config = config
        self.recompute = recompute
        self._uses_tracker = not keyed_attention_dropout and config.attention_rate > 0
        self.embedding = Embedding(config)
        self.blocks = nn.ModuleList(Block(config, keyed_attention_dropout) for _ in range(config.layers))
        self.final_norm = mpu.LayerNorm(config.hidden, config.norm_eps, bias=config.bias)
        shapes = {
            box.name: box.shape for placement in mpu.shard_map(self).values() for box in placement.boxes
        }
        self.parameter_count = sum(map(math.prod, shapes.values()))  # Of the whole model, without padding.

    @classmethod
    def build(
        cls, config: ModelConfig, seed: int | None, device: torch.device | str = "cpu", **options: Any
    ) -> Self:
        """This rank's shard of the model that `seed` stands for. With no seed, zeros to load weights into."""
        with torch.device("meta"):
            model = cls(config, **options)
        model.to_empty(device=device)
        for name, placement in mpu.shard_map(model).items():
            local = model.get_parameter(name).detach().zero_()
            for box in placement.boxes if seed is not None else ():
                model.initialize(local, box, seed or 0)
        return model

    def initialize(self, local: Tensor, box: mpu.Box, seed: int) -> None:
        """Give `box` of `local`, which holds zeros, its initial values."""
        if box.name.endswith("norm.weight"):
            box.of_local(local).fill_(1)
        elif box.name.endswith("output.weight"):  # These all add to the residual stream.
            mpu.keyed_normal_(local, box, seed, self.config.init_std / math.sqrt(2 * self.config.layers))
        elif box.name.endswith("weight"):
            mpu.keyed_normal_(local, box, seed, self.config.init_std)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        keys: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Logits [batch, seq, vocab] or, given `labels` [batch, seq], the summed loss. A label of -100 has none.

        `mask` [batch, 1, seq, seq] is true where a query sees a key, and causal by default. In training,
        `keys` [batch] decide each sample's dropout; without them, torch's generator draws them.
        """
        if not self.training or not (self.config.attention_rate or self.config.hidden_rate):
            keys = None
        elif keys is None:
            keys = torch.randint(2**62, tokens.shape[:1], device=tokens.device)
        x = self.embedding(tokens, positions, keys)  # [batch, seq, hidden]
        for number, block in enumerate(self.blocks, start=1):
            inputs = (block, x, mask, None if keys is None else mpu.fold_keys(keys, number))
            recompute = self.recompute if torch.is_grad_enabled() else None
            x = recompute(self._run_block, *inputs) if recompute else self._run_block(*inputs)
        x = self.final_norm(x)
        return (
            self.embedding.logits(x)
            if labels is None
            else self.embedding.loss_sum(x, labels, label_smoothing)
        )

    def _run_block(self, block: nn.Module, x: Tensor, mask: Tensor | None, keys: Tensor | None) -> Tensor:
        if keys is None or not self._uses_tracker:
            return block(x, mask, keys)
        with mpu.get_rng_tracker().fork():  # Around the block, since a fork inside would break its graph.
            return block(x, mask, keys)

    def flops_per_token(self, seq_len: int) -> int:
        """Of the matrix products of a forward and backward pass, counted as in the PaLM paper."""
        config = self.config
        block = 4 * config.hidden + 2 * config.ffn_size + 2 * seq_len
        return 6 * config.hidden * (config.layers * block + self.embedding.vocab_size)


class GPT2Model(Decoder):
    """The decoder with Megatron's call: (input_ids, position_ids, attention_mask) to (logits,)."""

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, position_ids: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> tuple[Tensor]:
        return (
            super().forward(input_ids, position_ids, None if attention_mask is None else attention_mask == 1),
        )
