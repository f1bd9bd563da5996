"""Computing the log-likelihood of given tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from data_utils.sampling import IGNORE_INDEX
from megalm.inference.decoding import padded

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 16384
_LOGIT_ROWS = 512


class Passage(NamedTuple):
    """Token ids, of which the last `scored` are predicted. The model's input is all but the last."""

    ids: Sequence[int]
    scored: int


def strided_passages(ids: Sequence[int], first: int, window: int, stride: int) -> Iterator[Passage]:
    """Yield windows of `window` inputs, `stride` apart, that score each token from index `first` exactly once."""
    start = 0
    while first < len(ids):
        stop = min(start + window + 1, len(ids))
        if stop > first:
            yield Passage(ids[start:stop], stop - first)
            first = stop
        start += stride


def _batches(passages: Sequence[Passage], device: torch.device) -> Iterator[tuple[list[int], Any, Any]]:
    """Yield batches of passages of similar length, each as (indices, inputs, labels)."""
    order = sorted(range(len(passages)), key=lambda index: -len(passages[index].ids))
    budget = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
    done = 0
    while done < len(order):
        indices = order[done : done + max(1, budget // len(passages[order[done]].ids))]
        chosen = [passages[index] for index in indices]
        labels = [[IGNORE_INDEX] * (len(ids) - 1 - scored) + list(ids[-scored:]) for ids, scored in chosen]
        inputs = padded([ids[:-1] for ids, _ in chosen], 0, device)
        yield indices, inputs, padded(labels, IGNORE_INDEX, device)
        done += len(indices)


def text_loss_head(labels: Tensor, special_ids: Sequence[int]) -> Callable[[Any, Tensor], Tensor]:
    """A model's `head` that returns the summed loss of `labels`, and that sum without the special tokens, as [2]."""

    def head(model: Any, hidden: Tensor) -> Tensor:
        total = model.embedding.loss_sum(hidden, labels, 0.0)
        is_special = torch.isin(labels, labels.new_tensor(special_ids))
        if not is_special.any():
            return torch.stack([total, total])
        return torch.stack(
            [total, total - model.embedding.loss_sum(hidden[is_special], labels[is_special], 0.0)]
        )

    return head


@torch.no_grad()
def batch_losses(
    model: Any, passages: Sequence[Passage], special_ids: Sequence[int], device: torch.device
) -> Iterator[tuple[int, list[float]]]:
    """Yield each batch's token count and the sums of `text_loss_head`. No rank holds the whole vocabulary's logits."""
    for indices, tokens, labels in _batches(passages, device):
        count = sum(len(passages[index].ids) - 1 for index in indices)
        scored = labels != IGNORE_INDEX
        head = text_loss_head(labels[scored], special_ids)
        yield count, model(tokens, labels=labels, select=scored, head=head).tolist()


def _token_scores(targets: Tensor, model: Any, hidden: Tensor) -> Tensor:
    """Each target's loss, and 1 if it is the likeliest token, as [2, targets]. The logits are computed in chunks."""
    chunks = []
    for states, own in zip(hidden.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
        logits = model.embedding.logits(states).float()
        chunks.append(torch.stack([F.cross_entropy(logits, own, reduction="none"), logits.argmax(1) == own]))
    return torch.cat(chunks, 1)


@torch.no_grad()
def passage_scores(
    model: Any, passages: Sequence[Passage], device: torch.device
) -> Iterator[tuple[int, float, bool]]:
    """Yield each passage's index, its log-probability, and whether greedy decoding would produce it."""
    for indices, tokens, labels in _batches(passages, device):
        scored = labels != IGNORE_INDEX
        scores = model(tokens, select=scored, head=partial(_token_scores, labels[scored])).cpu().double()
        counts = [passages[index].scored for index in indices]
        for index, (loss, hits) in zip(indices, scores.split(counts, 1), strict=True):
            yield index, -float(loss.sum()), bool(hits.all())


@torch.no_grad()
def segment_losses(
    model: Any, passages: Sequence[Passage], special_ids: Sequence[int], length: int, device: torch.device
) -> Iterator[tuple[int, list[float]]]:
    """Like `batch_losses`, for segments of `length` tokens. Each is read with the memory of the segments before it."""
    for passage in passages:
        ((_, tokens, labels),) = _batches([passage], device)
        memory = model.empty_memory(1, device)
        for inputs, targets in zip(tokens.split(length, 1), labels.split(length, 1), strict=True):
            head = text_loss_head(targets, special_ids)
            losses, memory = model(inputs, labels=targets, memory=memory, head=head)
            yield inputs.shape[1], losses.tolist()
