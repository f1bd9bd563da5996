"""The attention probabilities, which the fused kernel never makes, for a loss that compares them."""

from torch import Tensor

from megalm.nn.attention import Attention
from megalm.nn.block import Block
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View, masked
from megalm.nn.sublayer import Plugin


class AttentionMaps(Plugin):
    """Notes their logarithms [batch, this rank's heads, queries, keys], before any prompts or dropout."""

    reads_mask = True

    def __init__(self, sublayer: str, scale: float) -> None:
        super().__init__()
        self.sublayer, self.scale = sublayer, scale

    @classmethod
    def attach(cls, block: Block) -> None:
        for name in block.sites:
            if isinstance(sublayer := getattr(block, name), Attention):
                sublayer.plugins.insert(0, cls(name, sublayer.scale))

    def before_scores(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        view: View,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if view.notes is not None and "attention" in view.notes.kinds:
            keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            scores = ((query * self.scale) @ keys.transpose(2, 3)).float()
            view.note("attention", self.sublayer, masked(scores, mask).log_softmax(-1))
        return key, value, mask
