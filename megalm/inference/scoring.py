"""Computing the log-likelihood of given tokens."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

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


@torch.no_grad()
def batch_losses(
    model: Any, passages: Sequence[Passage], device: torch.device
) -> Iterator[tuple[int, float]]:
    """Yield each batch's token count and summed loss. No rank ever holds logits for the whole vocabulary."""
    for indices, tokens, labels in _batches(passages, device):
        count = sum(len(passages[index].ids) - 1 for index in indices)
        yield count, float(model(tokens, labels=labels, select=labels != IGNORE_INDEX))


@torch.no_grad()
def passage_scores(
    model: Any, passages: Sequence[Passage], device: torch.device
) -> Iterator[tuple[int, float, bool]]:
    """Yield each passage's index, its log-probability, and whether greedy decoding would produce it."""
    for indices, tokens, labels in _batches(passages, device):
        scored = labels != IGNORE_INDEX
        targets, logits = labels[scored], model(tokens, select=scored)
        pieces = zip(logits.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True)
        losses = torch.cat([F.cross_entropy(x.float(), y, reduction="none") for x, y in pieces])
        counts = [passages[index].scored for index in indices]
        is_greedy = (logits.argmax(1) == targets).cpu().split(counts)
        for index, loss, hits in zip(indices, losses.cpu().double().split(counts), is_greedy, strict=True):
            yield index, -float(loss.sum()), bool(hits.all())


@torch.no_grad()
def segment_losses(
    model: Any, passages: Sequence[Passage], length: int, device: torch.device
) -> Iterator[tuple[int, float]]:
    """Yield the token count and summed loss of each segment, read with the memory of the segments before it."""
    for passage in passages:
        ((_, tokens, labels),) = _batches([passage], device)
        memory = model.empty_memory(1, device)
        for inputs, targets in zip(tokens.split(length, 1), labels.split(length, 1), strict=True):
            loss, memory = model(inputs, labels=targets, memory=memory)
            yield inputs.shape[1], float(loss)
