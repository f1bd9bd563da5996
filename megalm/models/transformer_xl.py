"""Transformer-XL's memory: each layer also attends to its own inputs from the segments before."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megalm.models.hooks import StackHook
from megalm.nn import Block, LayerContext, ParallelBlock, SandwichNormBlock, SelfAttention


class MemoryBlock(Block):
    """A pre-norm block, whose memory goes through the same norm as its input."""

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        if ctx.attention.memory is not None:
            ctx = ctx.with_attention(memory=self.attention_norm(ctx.attention.memory.to(x.dtype)))
        return super().forward(x, ctx)


class _SandwichNormMemoryBlock(MemoryBlock, SandwichNormBlock):
    pass


class _ParallelMemoryBlock(MemoryBlock, ParallelBlock):
    pass


# What takes the place of each block that normalizes its attention's input. The other blocks need no change.
MEMORY_BLOCKS: dict[type[Block], type[Block]] = {
    Block: MemoryBlock,
    SandwichNormBlock: _SandwichNormMemoryBlock,
    ParallelBlock: _ParallelMemoryBlock,
}


class MemoryAttention(SelfAttention):
    """The memory gives keys and values, and no queries."""

    def project_qkv(self, x: Tensor, ctx: LayerContext) -> list[Tensor]:
        if (memory := ctx.attention.memory) is None:
            return super().project_qkv(x, ctx)
        query, key, value = super().project_qkv(torch.cat([memory.to(x.dtype), x], 1), ctx)
        return [query[:, :, memory.shape[1] :], key, value]


class Memory(StackHook):
    """For one forward pass: it hands each layer its memory, and records the inputs that extend it."""

    def __init__(self, by_layer: Sequence[Tensor], length: int) -> None:
        self._by_layer, self._length = by_layer, length
        self._inputs: dict[int, Tensor] = {}

    def before_layer(self, layer: int, x: Tensor, ctx: LayerContext) -> LayerContext:
        self._inputs[layer] = self._newest(x.detach()).clone()
        return ctx.with_attention(memory=self._by_layer[layer])

    def for_next_segment(self, output: Tensor) -> list[Tensor]:
        """A memory with one entry more than there are layers, as Megatron's has, also keeps the last `output`."""
        pairs = zip(self._by_layer, [*self._inputs.values(), output.detach()], strict=False)
        return [self._newest(torch.cat([old.to(output.dtype), new], 1)) for old, new in pairs]

    def _newest(self, states: Tensor) -> Tensor:
        return states[:, max(0, states.shape[1] - self._length) :]
