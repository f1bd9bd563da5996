"""The way into the blocks and the way out: token and position embeddings, and the output head."""

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.dropout import hidden_dropout
from megalm.nn.norms import make_norm
from megalm.nn.schemes import SCHEMES
from megalm.nn.sequence_sharding import Split

# Matrix products on a GPU are much slower at sizes that are not a multiple of 64.
VOCAB_MULTIPLE = 64
_DROPOUT_SITE = 0


class StackInput(nn.Module):
    """From token vectors to the input of a stack's first block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.positions = SCHEMES[config.positions](config)
        self.norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.scale = config.hidden**0.5 if config.scale_embedding else 1
        self.rate = config.hidden_rate

    def forward(self, x: Tensor, positions: Tensor, keys: Tensor | None, split: Split) -> Tensor:
        """`x` has the tensor group's stretch, and the result this rank's."""
        x = split.scatter(x)
        x = self.positions.embed(x if self.scale == 1 else x * self.scale, split.own(positions))
        return hidden_dropout(self.norm(x), self.rate, keys, _DROPOUT_SITE, split.place)


class Embedding(StackInput):
    """A tied head has no parameter of its own, so no way of moving or sharding the model can untie it."""

    def __init__(self, config: ModelConfig) -> None:
        if config.vocab_size is None or config.max_positions is None:
            raise ValueError("Set vocab_size and max_positions in the ModelConfig to build a model from it")
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.tokens = self._table(config, config.output_bias and config.tie_embeddings)
        self.head = None if config.tie_embeddings else self._table(config, config.output_bias)
        self.projection = (
            nn.Linear(config.embedding_rank, config.hidden, False) if config.embedding_rank else None
        )
        self.output_scale = config.hidden**-0.5 if config.scale_output else 1
        self.temperature = nn.Parameter(torch.ones(1)) if config.learned_temperature else None

    def _table(self, config: ModelConfig, bias: bool) -> mpu.VocabParallelEmbedding:
        width = config.embedding_rank or config.hidden
        return mpu.VocabParallelEmbedding(
            self.vocab_size, width, pad_to_multiple_of=VOCAB_MULTIPLE, bias=bias
        )

    def vectors(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) if self.projection is None else self.projection(self.tokens(tokens))

    def _narrowed(self, hidden: Tensor) -> Tensor:
        hidden = hidden if self.output_scale == 1 else hidden * self.output_scale
        return hidden if self.projection is None else hidden @ self.projection.weight

    def logits(self, hidden: Tensor, *, tempered: bool = True) -> Tensor:
        """Logits [..., vocab] of the real tokens, whole on every rank."""
        logits = (self.head or self.tokens).logits(self._narrowed(hidden))
        return logits / self.temperature if tempered and self.temperature is not None else logits

    def loss_sum(
        self, hidden: Tensor, labels: Tensor, label_smoothing: float, temperature: float = 1.0
    ) -> Tensor:
        table = self.head or self.tokens
        hidden = self._narrowed(hidden)
        bias: Tensor | None = table.bias
        if temperature != 1:
            hidden, bias = hidden / temperature, None if bias is None else bias / temperature
        if self.temperature is not None:
            hidden = hidden / self.temperature
            bias = None if bias is None else bias / mpu.copy_to_model_parallel_region(self.temperature)
        return mpu.linear_cross_entropy(
            hidden,
            table.weight,
            labels,
            bias=bias,
            vocab_size=self.vocab_size,
            label_smoothing=label_smoothing,
        )
