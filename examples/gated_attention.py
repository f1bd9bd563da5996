"""Gated attention (Qiu et al. 2025): a sigmoid gate, computed from the input, scales each head's result.

megalm train quickstart model.attention=gated --import examples/gated_attention.py
"""

from typing import Literal

from torch import Tensor, nn

import megalm
from megalm.nn import LayerContext, LayerSpec, SelfAttention, input_projection


@megalm.register("attention", "gated")
class GatedAttention(SelfAttention):
    """It inherits GQA, RoPE, the masks, the KV cache and every parallel axis, and adds only the gate."""

    def __init__(
        self, config: megalm.ModelConfig, spec: LayerSpec, per: Literal["head", "feature"] = "head"
    ) -> None:
        super().__init__(config, spec)
        # The gate's outputs are sharded over the tensor-parallel ranks just as the heads are.
        self.gate = input_projection(config, config.heads if per == "head" else self.query_width)
        nn.init.zeros_(self.gate.weight)  # Every gate starts half open.

    def heads(self, x: Tensor, ctx: LayerContext) -> Tensor:
        heads = super().heads(x, ctx).unflatten(-1, (self.local_heads, -1))  # [batch, seq, heads, head size]
        gates = self.gate(x).sigmoid().unflatten(-1, (self.local_heads, -1))
        return (heads * gates).flatten(-2)
