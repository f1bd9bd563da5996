"""The way into the blocks and the way out: token and position embeddings, and the output head."""

from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._dropout import hidden_dropout
from megalm.nn._norms import make_norm
from megalm.nn._positions import SCHEMES

# Matrix products on a GPU are much slower at sizes that are not a multiple of 64.
_VOCAB_MULTIPLE = 64
_DROPOUT_SITE = 0


class StackInput(nn.Module):
    """From token vectors to the input of a stack's first block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.positions = SCHEMES[config.positions](config)
        self.norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.scale = config.hidden**0.5 if config.scale_embedding else 1
        self.rate = config.hidden_rate

    def forward(self, x: Tensor, positions: Tensor, keys: Tensor | None) -> Tensor:
        x = self.positions.embed(x if self.scale == 1 else x * self.scale, positions)
        return hidden_dropout(self.norm(x), self.rate, keys, _DROPOUT_SITE)


class Embedding(StackInput):
    """A tied head has no parameter of its own, so no way of moving or sharding the model can untie it."""

    def __init__(self, config: ModelConfig) -> None:
        if config.vocab_size is None or config.max_positions is None:
            raise ValueError("Set vocab_size and max_positions in the ModelConfig to build a model from it")
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.tokens = self._table(config, config.output_bias and config.tie_embeddings)
        self.head = None if config.tie_embeddings else self._table(config, config.output_bias)

    def _table(self, config: ModelConfig, bias: bool) -> mpu.VocabParallelEmbedding:
        return mpu.VocabParallelEmbedding(
            self.vocab_size, config.hidden, pad_to_multiple_of=_VOCAB_MULTIPLE, bias=bias
        )

    def vectors(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits [..., vocab] of the real tokens, whole on every rank."""
        return (self.head or self.tokens).logits(hidden)

    def loss_sum(self, hidden: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        table = self.head or self.tokens
        return mpu.linear_cross_entropy(
            hidden,
            table.weight,
            labels,
            bias=table.bias,
            vocab_size=self.vocab_size,
            label_smoothing=label_smoothing,
        )
