"""Token and position embeddings, and the output head that shares the token table."""

import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn._dropout import hidden_dropout

# Matrix products on a GPU are much slower at sizes that are not a multiple of 64.
_VOCAB_MULTIPLE = 64
_DROPOUT_SITE = 0


class Embedding(nn.Module):
    """The head has no parameter of its own, so no way of moving or sharding the model can untie it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.vocab_size is None or config.max_positions is None:
            raise ValueError("Set vocab_size and max_positions in the ModelConfig to build a model from it")
        self.vocab_size = config.vocab_size
        self.tokens = mpu.VocabParallelEmbedding(
            self.vocab_size, config.hidden, pad_to_multiple_of=_VOCAB_MULTIPLE
        )
        self.positions = nn.Embedding(config.max_positions, config.hidden)
        self.rate = config.hidden_rate

    def forward(self, tokens: Tensor, positions: Tensor | None, keys: Tensor | None) -> Tensor:
        length, limit = tokens.shape[1], self.positions.num_embeddings
        if positions is None and length > limit:
            raise ValueError(f"The input has {length} tokens, and the model has {limit} positions")
        placed = self.positions.weight[:length] if positions is None else self.positions(positions)
        return hidden_dropout(self.tokens(tokens) + placed, self.rate, keys, _DROPOUT_SITE)

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits [..., vocab] of the real tokens, whole on every rank."""
        local = F.linear(mpu.copy_to_model_parallel_region(hidden), self.tokens.weight)
        return mpu.gather_from_model_parallel_region(local)[..., : self.vocab_size]

    def loss_sum(self, hidden: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        return mpu.linear_cross_entropy(
            hidden, self.tokens.weight, labels, vocab_size=self.vocab_size, label_smoothing=label_smoothing
        )
