"""The attention probabilities, which the fused kernels never compute, for a loss or an analysis that needs them."""

from torch import Tensor

from megalm.models import Transformer
from megalm.nn import AttentionMask, LayerContext
from megalm.nn.attention import Attention
from megalm.nn.sublayer import SublayerHook
from megalm.runtime.errors import UserError


def report_attention_maps(model: Transformer) -> None:
    """Have every attention report its log-probabilities as the aux output "attention", when that is asked for."""
    for _, name, sublayer in model.all_sublayers():
        if name == "feed_forward" or any(isinstance(hook, AttentionMaps) for hook in sublayer.hooks):
            continue
        if not isinstance(sublayer, Attention):
            raise UserError(f"{type(sublayer).__name__} is no SelfAttention, so it has no attention maps.")
        sublayer.add_hook(AttentionMaps(name, sublayer.scale, getattr(sublayer, "softcap", None)))
        sublayer.hooks.insert(0, sublayer.hooks.pop())  # It runs before any hook that adds keys.


class AttentionMaps(SublayerHook):
    """Reports [batch, local heads, queries, keys], without any prefix, sink or dropout."""

    def __init__(self, sublayer: str, scale: float, softcap: float | None) -> None:
        super().__init__()
        self.sublayer, self.scale, self.softcap = sublayer, scale, softcap

    def before_scores(
        self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, ctx: LayerContext
    ) -> tuple[Tensor, Tensor, AttentionMask]:
        if ctx.aux is not None and "attention" in ctx.aux.kinds:
            keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            scores = ((query * self.scale) @ keys.transpose(2, 3)).float()
            if self.softcap is not None:
                scores = self.softcap * (scores / self.softcap).tanh()
            ctx.report("attention", self.sublayer, mask.apply(scores).log_softmax(-1))
        return key, value, mask
