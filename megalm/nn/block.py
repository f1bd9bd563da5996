"""The transformer blocks, and the spec from which each one is built."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from megalm.config import ModelConfig
from megalm.nn.context import LayerContext
from megalm.nn.custom import build_part, is_custom
from megalm.nn.dropout import RngStream, hidden_dropout
from megalm.nn.sublayer import Sublayer, call_sublayer
from megalm.runtime.errors import UserError

SublayerFactory = Callable[[ModelConfig, "LayerSpec"], Sublayer]


class LayerSpec(NamedTuple):
    """What one layer is made of. The config resolves to one of these for each layer, and a family may change it."""

    number: int
    """The layer's index in its stack, from 0."""
    block: type["Block"]
    """`Block` or a subclass, such as `PostNormBlock`. It decides where the norms stand."""
    attention: SublayerFactory
    """The class of the self-attention, which is called with (config, spec)."""
    feed_forward: SublayerFactory
    """The class of the MLP or MoE, which is called with (config, spec)."""
    norm: Callable[[ModelConfig], nn.Module]
    """The class of the block's norms, which is called with (config)."""
    window: int | None = None
    """The sliding window of the self-attention, or None for full attention."""
    cross_attention: SublayerFactory | None = None
    """In an encoder-decoder's decoder, the class of the attention over the encoder's states."""
    rope: bool = True
    """Whether the self-attention applies RoPE, in a model that has it."""


class Block(nn.Module):
    """A pre-norm transformer block. It maps hidden states [batch, seq, hidden] to the same shape."""

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.dropout_p = config.hidden_dropout_p
        self.attention_norm = build_part(spec.norm, config)
        self.attention = _build_sublayer(spec.attention, config, spec)
        if spec.cross_attention is not None:
            self.cross_attention_norm = build_part(spec.norm, config)
            self.cross_attention = _build_sublayer(spec.cross_attention, config, spec)
        self.feed_forward_norm = build_part(spec.norm, config)
        self.feed_forward = _build_sublayer(spec.feed_forward, config, spec)
        self.has_cross_attention = spec.cross_attention is not None

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = x + self.attend(self.attention_norm(x), ctx)
        if self.has_cross_attention:
            x = x + self.cross_attend(self.cross_attention_norm(x), ctx)
        return x + self.feed(self.feed_forward_norm(x), ctx)

    def attend(self, x: Tensor, ctx: LayerContext, norm: nn.Module | None = None) -> Tensor:
        """Self-attention, then any `norm`, and dropout."""
        return self._branch(self.attention, x, ctx, norm, RngStream.ATTENTION_OUTPUT)

    def cross_attend(self, x: Tensor, ctx: LayerContext, norm: nn.Module | None = None) -> Tensor:
        """Attention over the encoder's states, then any `norm`, and dropout."""
        return self._branch(self.cross_attention, x, ctx, norm, RngStream.CROSS_ATTENTION_OUTPUT)

    def feed(self, x: Tensor, ctx: LayerContext, norm: nn.Module | None = None) -> Tensor:
        """The feed-forward layer, then any `norm`, and dropout."""
        return self._branch(self.feed_forward, x, ctx, norm, RngStream.FEED_FORWARD_OUTPUT)

    def _branch(
        self, sublayer: Sublayer, x: Tensor, ctx: LayerContext, norm: nn.Module | None, stream: int
    ) -> Tensor:
        y = call_sublayer(sublayer, x, ctx)
        y = y if norm is None else norm(y)
        return hidden_dropout(y, self.dropout_p, ctx.keys, stream, ctx.sharding.shard_index)

    def sublayers(self) -> dict[str, Sublayer]:
        """The block's sublayers by name, in the order in which they run."""
        return {name: child for name, child in self.named_children() if isinstance(child, Sublayer)}

    def sequence_parallel_parameters(self) -> list[nn.Parameter]:
        """Those that meet only the local sequence shard, so that the tensor ranks must sum their gradients."""
        gathered: set[nn.Parameter] = set()
        for sublayer in self.sublayers().values():
            gathered.update(sublayer.parameters())
            if sublayer.takes_sequence_shards:  # Its output bias is added after the reduce-scatter.
                gathered.discard(getattr(sublayer.output, "bias", None))
        return [parameter for parameter in self.parameters() if parameter not in gathered]


class PostNormBlock(Block):
    """A block that normalizes after each residual sum, as the original Transformer and BART do."""

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = self.attention_norm(x + self.attend(x, ctx))
        if self.has_cross_attention:
            x = self.cross_attention_norm(x + self.cross_attend(x, ctx))
        return self.feed_forward_norm(x + self.feed(x, ctx))


class OutputNormBlock(Block):
    """A block that normalizes each sublayer's output, and not its input, as OLMo 2 does."""

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = x + self.attend(x, ctx, self.attention_norm)
        if self.has_cross_attention:
            x = x + self.cross_attend(x, ctx, self.cross_attention_norm)
        return x + self.feed(x, ctx, self.feed_forward_norm)


class SandwichNormBlock(Block):
    """A block that normalizes both the input and the output of each sublayer, as Gemma 3 does."""

    def __init__(self, config: ModelConfig, spec: LayerSpec) -> None:
        super().__init__(config, spec)
        self.attention_output_norm = build_part(spec.norm, config)
        if self.has_cross_attention:
            self.cross_attention_output_norm = build_part(spec.norm, config)
        self.feed_forward_output_norm = build_part(spec.norm, config)

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        x = x + self.attend(self.attention_norm(x), ctx, self.attention_output_norm)
        if self.has_cross_attention:
            x = x + self.cross_attend(self.cross_attention_norm(x), ctx, self.cross_attention_output_norm)
        return x + self.feed(self.feed_forward_norm(x), ctx, self.feed_forward_output_norm)


class ParallelBlock(Block):
    """A pre-norm block whose sublayers all read the block's input, as in GPT-NeoX."""

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        y = x + self.attend(self.attention_norm(x), ctx)
        if self.has_cross_attention:
            y = y + self.cross_attend(self.cross_attention_norm(x), ctx)
        return y + self.feed(self.feed_forward_norm(x), ctx)


def _build_sublayer(factory: SublayerFactory, config: ModelConfig, spec: LayerSpec) -> Sublayer:
    sublayer = build_part(factory, config, spec)
    if not isinstance(sublayer, Sublayer):
        raise UserError(f"{type(sublayer).__name__} must be a subclass of megalm.nn.Sublayer.")
    if is_custom(sublayer):  # Even a subclass of megalm's own layers is then written for whole sequences.
        sublayer.takes_sequence_shards = False
    return sublayer
