"""The two ends of a model: token and position embeddings, and the output head."""

from typing import Any

from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn.context import LayerContext
from megalm.nn.custom import build_part
from megalm.nn.dropout import hidden_dropout
from megalm.nn.initializers import ZEROS, ByRole, initialize_with
from megalm.nn.norms import norm_class
from megalm.nn.position_schemes import POSITION_SCHEMES

VOCAB_MULTIPLE = 64  # Matmuls on a GPU are much slower at sizes that are not a multiple of this.
_DROPOUT_STREAM = 0


class StackInput(nn.Module):
    """Turns token vectors into the input of a stack's first block: scale, positions, norm and dropout."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.positions = POSITION_SCHEMES[config.positions](config)
        self.norm = build_part(norm_class(config), config) if config.embedding_norm else nn.Identity()
        self.scale = config.hidden**0.5 if config.scale_embedding else 1
        self.dropout_p = config.hidden_dropout_p

    def forward(self, x: Tensor, positions: Tensor, ctx: LayerContext) -> Tensor:
        """`x` is a context shard, and the result is this rank's sequence shard."""
        x = ctx.sharding.scatter(x)
        x = self.positions.embed(
            x if self.scale == 1 else x * self.scale, ctx.sharding.local_shard(positions)
        )
        return hidden_dropout(
            self.norm(x), self.dropout_p, ctx.keys, _DROPOUT_STREAM, ctx.sharding.shard_index
        )


class Embedding(StackInput):
    """Adds the token table and the output head, both sharded by vocabulary.

    A tied head has no parameter of its own, so no way of moving or sharding the model can untie it.
    """

    def __init__(self, config: ModelConfig) -> None:
        if config.vocab_size is None or config.max_positions is None:
            raise ValueError("Set vocab_size and max_positions in the ModelConfig to build a model from it")
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.tokens = self._table(config, config.output_bias and config.tie_embeddings, ByRole("table"))
        self.head = None if config.tie_embeddings else self._table(config, config.output_bias, ByRole("head"))
        self.projection = None
        if config.embedding_rank:
            projection = nn.Linear(config.embedding_rank, config.hidden, bias=False)
            self.projection = initialize_with(projection, weight=ByRole("input"))
        self.output_scale = config.hidden**-0.5 if config.scale_output else 1
        self.softcap = config.logit_softcap

    def _table(self, config: ModelConfig, bias: bool, role: ByRole) -> mpu.VocabParallelEmbedding:
        width = config.embedding_rank or config.hidden
        table = mpu.VocabParallelEmbedding(
            self.vocab_size, width, pad_to_multiple_of=VOCAB_MULTIPLE, bias=bias
        )
        return initialize_with(table, weight=role, bias=ZEROS)

    def look_up(self, tokens: Tensor) -> Tensor:
        vectors = self.tokens(tokens)
        return vectors if self.projection is None else self.projection(vectors)

    def _head_input(self, hidden: Tensor) -> Tensor:
        hidden = hidden if self.output_scale == 1 else hidden * self.output_scale
        return hidden if self.projection is None else hidden @ self.projection.weight

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 logits [..., vocab], unsharded and without the table's padding."""
        logits = (self.head or self.tokens).logits(self._head_input(hidden))
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()

    def loss_sum(
        self, hidden: Tensor, labels: Tensor, label_smoothing: float, temperature: float = 1.0
    ) -> Tensor:
        """The summed cross entropy, by the fused loss, which never holds all logits at once."""
        hidden, weight, options = self._fused_loss_inputs(hidden, temperature)
        return mpu.linear_cross_entropy(hidden, weight, labels, label_smoothing=label_smoothing, **options)

    def loss_sum_with_z_loss(
        self, hidden: Tensor, labels: Tensor, label_smoothing: float, temperature: float, z_loss: float
    ) -> tuple[Tensor, Tensor]:
        """The same plus the weighted z-loss, and the summed z-loss on its own."""
        hidden, weight, options = self._fused_loss_inputs(hidden, temperature)
        return mpu.linear_cross_entropy_with_z_loss(
            hidden, weight, labels, z_loss, label_smoothing=label_smoothing, **options
        )

    def _fused_loss_inputs(self, hidden: Tensor, temperature: float) -> tuple[Tensor, Tensor, dict[str, Any]]:
        table = self.head or self.tokens
        hidden, bias = self._scale_logits(self._head_input(hidden), table.bias, temperature)
        softcap = self.softcap and self.softcap / temperature
        return hidden, table.weight, {"bias": bias, "vocab_size": self.vocab_size, "softcap": softcap}

    def _scale_logits(
        self, hidden: Tensor, bias: Tensor | None, temperature: float
    ) -> tuple[Tensor, Tensor | None]:
        """Divide the logits by `temperature` before they exist, through the head's input and bias."""
        if temperature == 1:
            return hidden, bias
        return hidden / temperature, None if bias is None else bias / temperature
