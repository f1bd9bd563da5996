"""QK-clip (Kimi K2): after each update, scale down the query and key weights of heads whose logits grew too large."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megalm.config import Config
from megalm.contracts import Batch, LocalShard, LossTerm
from megalm.models import Decoder
from megalm.nn import AuxOutputs, SelfAttention
from megalm.tasks.losses import Loss, real_rows, reduce_over_job


class QKClip(Loss):
    """Finds each self-attention head's largest logit in a step's global batch. It adds no term to the loss."""

    keys = ("optim.qk_clip",)
    terms: Sequence[LossTerm] = ()
    statistic_kinds = ("largest_scores",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._attentions: dict[str, SelfAttention] = {}
        self._rows: dict[tuple[str, int, str], int] = {}  # By the key of a layer's aux output.
        self._largest: Tensor | None = None  # [attention modules, heads]

    def prepare_model(self, model: Decoder) -> None:
        self._attentions = {
            name: own for name, own in model.named_modules() if isinstance(own, SelfAttention)
        }
        rows = {own: row for row, own in enumerate(self._attentions.values())}
        self._rows = {
            (stack.stack_name, layer, "attention"): rows[attention]
            for stack in model.stacks()
            for layer, number in enumerate(stack.block_numbers, 1)
            if (attention := stack.own_blocks()[number].attention) in rows
        }

    def before_loading(self, job: Any) -> None:
        backend = job.loop.backend
        backend.optimizer.register_step_post_hook(lambda *_: self._clip(backend.trained))

    def before_step(self, batches: list[Batch]) -> None:
        if self._largest is None:
            shape = (len(self._attentions), max(self.config.model.heads, self.config.model.encoder.heads))
            self._largest = batches[0]["labels"].new_empty(shape, dtype=torch.float32)
        self._largest.fill_(-math.inf)

    def after_forward(self, aux: AuxOutputs, batch: Batch) -> None:
        assert self._largest is not None
        is_filler = ~real_rows(batch).unsqueeze(1)
        for key, number in self._rows.items():
            if (by_sequence := aux["largest_scores"].get(key)) is not None:  # Or another stage has the layer.
                row = self._largest[number, : by_sequence.shape[1]]
                row.copy_(row.maximum(by_sequence.masked_fill(is_filler, -math.inf).amax(0)))

    @torch.no_grad()
    def _clip(self, trained: Sequence[LocalShard]) -> None:
        """It runs on the master weights, before they are rounded and all-gathered."""
        limit = self.config.optim.qk_clip
        assert self._largest is not None and limit is not None
        score_factors = limit / reduce_over_job(self._largest, dist.ReduceOp.MAX).clamp(min=limit)
        factors = {
            f"{path}.{part}": by_row
            for (path, attention), by_head in zip(self._attentions.items(), score_factors, strict=True)
            for part, by_row in attention.row_factors(
                by_head[: attention.query_width // attention.head_size]
            ).items()
        }
        for local in trained:
            for box in local.boxes:
                if (by_row := factors.get(box.name.rpartition(".")[0])) is not None:
                    own = by_row.narrow(0, box.offset[0], box.size[0]).to(local.tensor.device)
                    box.of_local(local.tensor).mul_(own.view(-1, *[1] * (len(box.size) - 1)))

    def metrics(self) -> dict[str, float]:
        return {} if self._largest is None else {"largest_attention_logit": float(self._largest.max())}
