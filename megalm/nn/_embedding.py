"""The way into the blocks and the way out: token and position embeddings, and the output head."""

from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._dropout import hidden_dropout
from megalm.nn._positions import SCHEMES

# Matrix products on a GPU are much slower at sizes that are not a multiple of 64.
_VOCAB_MULTIPLE = 64
_DROPOUT_SITE = 0


class Embedding(nn.Module):
    """A tied head has no parameter of its own, so no way of moving or sharding the model can untie it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.vocab_size is None or config.max_positions is None:
            raise ValueError("Set vocab_size and max_positions in the ModelConfig to build a model from it")
        self.vocab_size = config.vocab_size
        self.tokens = self._table(config)
        self.positions = SCHEMES[config.positions](config)
        self.head = None if config.tie_embeddings else self._table(config)
        self.scale = config.hidden**0.5 if config.scale_embedding else 1
        self.rate = config.hidden_rate

    def _table(self, config: ModelConfig) -> mpu.VocabParallelEmbedding:
        return mpu.VocabParallelEmbedding(self.vocab_size, config.hidden, pad_to_multiple_of=_VOCAB_MULTIPLE)

    def forward(self, tokens: Tensor, positions: Tensor, keys: Tensor | None) -> Tensor:
        x = self.tokens(tokens) if self.scale == 1 else self.tokens(tokens) * self.scale
        return hidden_dropout(self.positions.embed(x, positions), self.rate, keys, _DROPOUT_SITE)

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits [..., vocab] of the real tokens, whole on every rank."""
        return (self.head or self.tokens).logits(hidden)

    def loss_sum(self, hidden: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        weight = (self.head or self.tokens).weight
        return mpu.linear_cross_entropy(
            hidden, weight, labels, vocab_size=self.vocab_size, label_smoothing=label_smoothing
        )
