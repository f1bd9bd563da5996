"""Measuring one step closely: the loss of each token, and the norms of each layer's outputs and gradients."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import mpu
from megalm.config import Config
from megalm.contracts import Batch, LossTerm
from megalm.models import not_padding
from megalm.runtime.generators import dropout_keys
from megalm.tasks import TokenTask
from megalm.tasks.losses import Loss, ModelOutputs, has_label
from megalm.tools.verify.probe import OutputNorms
from megalm.training import Loop
from megalm.training.callbacks.layer_stats import gradient_norms, layer_of

_CHUNK_LOGITS = 2**23


@dataclass(frozen=True)
class Measurement:
    """One step, as all ranks know it. The arrays have an entry for each row of the global batch."""

    step: int
    sources: list[str]
    loss_sums: np.ndarray
    token_counts: np.ndarray
    outputs: dict[str, float]  # The RMS over the tokens of each output's norm, in the order of the layers.
    gradients: dict[str, float]

    def mean_loss(self, source: str | None = None) -> float:
        rows = np.array([source in (None, own) for own in self.sources])
        return float(self.loss_sums[rows].sum() / max(1, self.token_counts[rows].sum()))

    def tokens(self, source: str) -> int:
        return int(self.token_counts[[own == source for own in self.sources]].sum())


class _TokenLosses(Loss):
    """Keeps the cross entropy of each token of the training passes, with their dropout. It adds no term to the loss."""

    terms: Sequence[LossTerm] = ()

    def __init__(self, config: Config, task: TokenTask) -> None:
        super().__init__(config)
        self._objective = task.objective
        # By the row's dropout key, which is unique in a step: the positions that this rank scored, and their losses.
        self.by_key: dict[int, tuple[Tensor, Tensor]] = {}
        self.tokens = Counter[str]()  # Those that are no padding, by stack.

    def before_step(self, batches: list[Batch]) -> None:
        for batch in batches:
            is_real = not_padding(batch["labels"])
            self.tokens["decoder"] += int(is_real.sum())
            if "source" in batch:
                self.tokens["encoder"] += int(((batch["source"] >= 0) & is_real[:, :1]).sum())

    @torch.no_grad()
    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        batch, config = outputs.batch, outputs.config
        is_scored, whole_rows = has_label(batch), batch["row_labels"]
        if not is_scored.any():
            return []

        def cross_entropy(hidden: Tensor, labels: Tensor) -> Tensor:
            logits = outputs.model.embedding.logits(hidden).float() / config.loss.temperature
            smoothing = config.train.label_smoothing
            return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)

        size = max(1, _CHUNK_LOGITS // (config.model.vocab_size or 1))
        chunks = (values[is_scored].split(size) for values in (outputs.hidden, batch["labels"]))
        losses = torch.cat(list(map(cross_entropy, *chunks))).cpu()
        columns = torch.arange(whole_rows.shape[1], device=whole_rows.device).expand_as(whole_rows)
        positions = self._objective.context_shard({"labels": columns})["labels"][is_scored].cpu()
        counts = is_scored.sum(1).tolist()
        for key, own, values in zip(
            batch["keys"].tolist(), positions.split(counts), losses.split(counts), strict=True
        ):
            if len(own) and mpu.get_model_parallel_rank() == 0:  # The group's other ranks hold copies.
                self.by_key[key] = own, values
        return []


class StepWatch:
    """Watches the training passes of `step`, from when it is made until `finish`. Every rank must call its methods."""

    def __init__(self, loop: Loop, step: int) -> None:
        self._loop, self._task, self.step = loop, cast(TokenTask, loop.task), step
        self._config = self._task.config
        self._outputs = OutputNorms(loop, self._config)
        self._token_losses = _TokenLosses(self._config, self._task)
        self._task.objective.losses.append(self._token_losses)
        self._by_row: dict[int, tuple[Tensor, Tensor]] = {}

    def finish(self, grad_norm: float | None = None) -> Measurement:
        """`grad_norm` is the norm before clipping, if the gradients have been clipped."""
        loop, sources = self._loop, self._task.sources_of(self.step)
        self._task.objective.losses.remove(self._token_losses)
        keys = dropout_keys(self._config.run.seed, self.step, 0, len(sources))[0].tolist()
        found = self._token_losses.by_key
        self._by_row = {row: found[key] for row, key in enumerate(keys) if key in found}
        own = [[row, float(losses.double().sum()), len(losses)] for row, (_, losses) in self._by_row.items()]
        sums, counts, tokens = np.zeros(len(sources)), np.zeros(len(sources), np.int64), Counter[str]()
        for rows, tokens_of_rank in loop.world.gather([own, self._token_losses.tokens]):
            tokens.update(tokens_of_rank)
            for row, total, count in rows:
                sums[row] += total
                counts[row] += count
        norms, outputs = self._outputs.collect(), {}
        for name in sorted(norms, key=_place_in_the_model):
            stack = "encoder" if name.startswith("encoder.") else "decoder"
            count = max(1, tokens[stack] // self._config.parallel.replica_size)
            outputs[_module_name(name)] = norms[name] / count**0.5
        return Measurement(self.step, sources, sums, counts, outputs, gradient_norms(loop, grad_norm))

    def losses_by_position(self, rows: Sequence[int]) -> dict[int, dict[int, float]]:
        """For each of these rows of the finished step, the loss at each position that has a label."""
        own = [[row, *(part.tolist() for part in self._by_row[row])] for row in rows if row in self._by_row]
        found: dict[int, dict[int, float]] = {row: {} for row in rows}
        for of_rank in self._loop.world.gather(own):
            for row, positions, losses in of_rank:
                found[row].update(zip(positions, losses, strict=True))
        return found


def _place_in_the_model(name: str) -> tuple[bool, int]:
    block = next((int(part) for part in name.split(".") if part.isdigit()), -1)
    return not name.startswith("encoder."), block


def _module_name(name: str) -> str:
    """Such as "layer_2 attention" for "blocks.1.attention", since the metrics count layers from 1."""
    layer = layer_of(name)
    return f"{layer} {name.partition('blocks.')[2].partition('.')[2]}" if "layer_" in layer else name
