"""What a layer is given beside its input."""

from typing import Any, NamedTuple

from torch import Tensor

from megalm.nn.kv_cache import LayerCache
from megalm.nn.masks import AttentionMask, Documents
from megalm.nn.sequence_sharding import SequenceSharding


class AuxOutputs:
    """Collects the tensors that layers report to loss terms, such as an MoE router's balance loss.

    Only the `kinds` that some loss term has asked for are kept. `aux[kind]` is a dictionary whose keys are
    (stack, layer, name), as in ("decoder", 1, "feed_forward"). Layers are numbered from 1.
    """

    def __init__(self, *kinds: str) -> None:
        self.kinds: dict[str, dict[Any, Tensor]] = {kind: {} for kind in kinds}

    def __getitem__(self, kind: str) -> dict[Any, Tensor]:
        return self.kinds[kind]

    def add(self, kind: str, key: Any, value: Tensor) -> None:
        """Keep `value` if its kind is wanted. A layer that is recomputed overwrites its own entry."""
        if kind in self.kinds:
            self.kinds[kind][key] = value


class AttentionMetadata(NamedTuple):
    """What attention needs beside the hidden states. It describes whole sequences, even where they are sharded."""

    mask: AttentionMask = AttentionMask()
    position_tables: tuple[Tensor, ...] = ()  # Such as RoPE's cosines and sines.
    memory: Tensor | None = None  # [batch, length, hidden] of the segments before, for Transformer-XL.
    encoder_states: Tensor | None = None  # [batch, source length, hidden], for cross-attention.
    encoder_mask: Tensor | None = None
    window_position_tables: tuple[Tensor, ...] = ()  # If the layers with a sliding window have their own.
    # If set, those layers add it to their mask, to get flash attention.
    window_documents: Documents | None = None
    # For linear attention: how many earlier tokens each token sees [batch or 1, seq]. None if it sees them all.
    history: Tensor | None = None

    def for_layer(self, window: int | None, rope: bool) -> "AttentionMetadata":
        """Give a layer its own sliding window and position tables. One without RoPE gets no tables."""
        tables = (
            self.window_position_tables if window and self.window_position_tables else self.position_tables
        )
        mask = self.mask
        if window:
            mask = mask._replace(window=window, documents=mask.documents or self.window_documents)
        return self._replace(mask=mask, position_tables=tables if rope else ())


class RoutingMetadata(NamedTuple):
    """What an MoE router needs beside the hidden states."""

    is_token: Tensor | None = None  # [batch, seq], false for padding. None if there is no padding.
    dropless: bool = False  # Otherwise experts have a capacity, and tokens can displace one another.


class LayerContext(NamedTuple):
    """The second argument of every block and sublayer. The model makes one for each layer of a forward pass."""

    attention: AttentionMetadata = AttentionMetadata()
    """The mask, as `attention.mask`, and the position tables."""
    sharding: SequenceSharding = SequenceSharding()
    """How the sequence is split over context-parallel and sequence-parallel ranks."""
    keys: Tensor | None = None
    """This layer's RNG keys for dropout, one for each sample. None in evaluation."""
    step_key: Tensor | None = None
    """An RNG key for what all samples of a step draw alike. None in evaluation."""
    cache: LayerCache | None = None
    """This layer's KV cache while generating, and otherwise None."""
    routing: RoutingMetadata = RoutingMetadata()
    aux: AuxOutputs | None = None  # None unless some loss term asks for aux outputs.
    layer: int | None = None  # Only a stack hook sets it, so that other blocks share one compiled graph.

    def report(self, kind: str, name: Any, value: Tensor) -> None:
        """Hand `value` to the loss terms that have `kind` among their `aux_kinds`."""
        if self.aux is not None:
            self.aux.add(kind, name, value)

    def with_attention(self, **fields: Any) -> "LayerContext":
        """A copy with other values for some fields of `attention`."""
        return self._replace(attention=self.attention._replace(**fields))

    def gathered(self) -> "LayerContext":
        """The context for hidden states that have been all-gathered over the sequence-parallel ranks."""
        return self._replace(sharding=self.sharding._replace(tensor=1))
