"""The base class of attention and feed-forward layers, and the hooks by which a converter changes one."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import mpu
from megalm.nn.context import LayerContext
from megalm.nn.masks import AttentionMask


class SublayerHook(nn.Module):
    """Changes the tensors that pass through a sublayer. Its parameters become part of the model."""

    def after_projection(self, parts: tuple[str, ...], x: Tensor, y: Tensor) -> Tensor:
        """An attention's linear layer has mapped `x` to `y`, which fuses `parts` such as ("key", "value")."""
        return y

    def before_scores(
        self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, ctx: LayerContext
    ) -> tuple[Tensor, Tensor, AttentionMask]:
        """Return the keys, values and mask that an attention will use."""
        return key, value, mask

    def before_output(self, inner: Tensor, ctx: LayerContext) -> Tensor:
        """`inner` is the input of the output projection: this rank's heads, or its shard of the MLP's features."""
        return inner

    def after_sublayer(self, x: Tensor, y: Tensor, ctx: LayerContext) -> Tensor:
        """The sublayer has mapped `x` to `y`."""
        return y


class Sublayer(nn.Module):
    """An attention or a feed-forward layer. `forward(x, ctx)` returns what the block adds to the residual stream.

    `x` and the result are [batch, seq, hidden], and the same on all tensor-parallel ranks.
    """

    # The aux outputs that are summed over layers, and so across pipeline stages: "sample" for a tensor [batch],
    # and "scalar" for one number.
    aux_sums: ClassVar[Mapping[str, str]] = {}
    # If true, `x` and the result are sequence shards under sequence parallelism, and the sublayer's own linear
    # layers all-gather and reduce-scatter. Otherwise the block does that around the sublayer.
    takes_sequence_shards = False
    selective_recompute = False
    is_traceable = True  # If false, torch.compile gets only the block's other sublayers.

    def __init__(self) -> None:
        super().__init__()
        self.hooks: list[SublayerHook] = []

    def extra_flops(self, keys: int) -> int:
        """One token's forward FLOPs beyond the matmuls with weights, where it attends to `keys` keys. It is for MFU."""
        return 0

    def add_hook(self, hook: SublayerHook, name: str | None = None) -> None:
        """With a `name`, the hook also becomes a child module, so that its parameters are saved under that name."""
        if name is not None:
            self.add_module(name, hook)
        self.hooks.append(hook)
        self.takes_sequence_shards = False

    def use_fp8(self) -> None:
        """Train the sublayer's own projections in fp8. Those of its hooks are too narrow to gain."""
        for layer in self.children():
            if isinstance(layer, mpu.ColumnParallelLinear | mpu.RowParallelLinear):
                layer.fp8 = True

    def recomputed(self, function: Callable[..., Tensor], *args: Any, draws: bool = False) -> Tensor:
        """Call `function(*args)`. Under `train.recompute=selective`, the backward pass recomputes its activations.

        Pass `draws=True` if it draws from torch's generator.
        """
        if not (self.selective_recompute and torch.is_grad_enabled()):
            return function(*args)
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=draws)

    def _before_output(self, inner: Tensor, ctx: LayerContext) -> Tensor:
        for hook in self.hooks:
            inner = hook.before_output(inner, ctx)
        return inner


def call_sublayer(sublayer: Sublayer, x: Tensor, ctx: LayerContext) -> Tensor:
    """Run a sublayer and its hooks on this rank's sequence shard `x`."""
    if ctx.sharding.tensor > 1 and not sublayer.takes_sequence_shards:
        return ctx.sharding.scatter(call_sublayer(sublayer, ctx.sharding.gather(x), ctx.gathered()))
    y = sublayer(x, ctx)
    for hook in sublayer.hooks:
        y = hook.after_sublayer(x, y, ctx)
    return y
