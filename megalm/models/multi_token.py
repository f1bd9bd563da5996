"""Multi-token prediction (MTP), as in DeepSeek-V3.

Depth k joins the states of depth k - 1 with the embedding of the token k places ahead, runs one more block, and
predicts the token after that one through the model's own output head. Depth 0 is the main model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.config import ModelConfig
from megalm.nn.custom import build_part
from megalm.nn.norms import norm_class
from megalm.nn.projections import ReplicatedLinear


class PredictionDepth(nn.Module):
    """What stands before and after one depth's block. The block itself follows the main layers in the stack."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding_norm = build_part(norm_class(config), config)
        self.hidden_norm = build_part(norm_class(config), config)
        self.projection = ReplicatedLinear(2 * config.hidden, config.hidden, False)
        self.output_norm = build_part(norm_class(config), config)

    def forward(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        """The input of the block."""
        return self.projection(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1))


def shifted(values: Tensor, depth: int, filler: int) -> Tensor:
    """Each position of `values` [batch, seq] gets the value `depth` places ahead, or else `filler`."""
    return F.pad(values, (0, depth), value=filler)[:, depth:]
