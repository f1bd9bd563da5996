"""The largest attention logits of a step, for the log and for QK-clip."""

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
from megalm.tasks.losses import Loss, layer_name, real_rows, reduce_over_job


class AttentionLogits(Loss):
    """Finds each self-attention head's largest logit in a step's global batch. It adds no term to the loss.

    QK-clip (Kimi K2) then scales down the query and key weights of the heads whose logits have grown too large.
    """

    keys = ("optim.qk_clip", "train.layer_stats_every")
    terms: Sequence[LossTerm] = ()
    is_watching = False  # Without QK-clip, it looks only at the steps for which this is set.

    @property
    def statistic_kinds(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("largest_scores",) if self.is_watching or self.config.optim.qk_clip else ()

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
        if self.config.optim.qk_clip:
            backend.optimizer.register_step_post_hook(lambda *_: self._clip(backend.trained))

    def before_step(self, batches: list[Batch]) -> None:
        if self._largest is None:
            shape = (len(self._attentions), max(self.config.model.heads, self.config.model.encoder.heads))
            self._largest = batches[0]["labels"].new_empty(shape, dtype=torch.float32)
        if self.statistic_kinds:
            self._largest.fill_(-math.inf)

    def after_forward(self, aux: AuxOutputs, batch: Batch) -> None:
        assert self._largest is not None
        if not self.statistic_kinds:
            return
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

    def largest_by_layer(self) -> dict[str, float]:
        assert self._largest is not None
        largest = reduce_over_job(self._largest, dist.ReduceOp.MAX).amax(1).tolist()
        return {layer_name(stack, layer): largest[row] for (stack, layer, _), row in self._rows.items()}

    def metrics(self) -> dict[str, float]:
        if self._largest is None or not self._largest.numel() or not self.config.optim.qk_clip:
            return {}
        return {"largest_attention_logit": float(self._largest.max())}
