"""How likely a model finds given tokens."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from data_utils.sampling import IGNORE_INDEX
from megalm.inference.decoding import padded

_BATCH_TOKENS = {"cpu": 2048}
_BATCH_TOKENS_ELSEWHERE = 16384
_LOGIT_ROWS = 512


class Passage(NamedTuple):
    """Tokens, of which the last `scored` are predicted. The model reads all but the last."""

    ids: Sequence[int]
    scored: int


def strided_passages(ids: Sequence[int], first: int, window: int, stride: int) -> Iterator[Passage]:
    """Each token from `first` is scored once. The windows read `window` tokens, and lie `stride` apart."""
    start = 0
    while first < len(ids):
        stop = min(start + window + 1, len(ids))
        if stop > first:
            yield Passage(ids[start:stop], stop - first)
            first = stop
        start += stride


def _batches(passages: Sequence[Passage], device: torch.device) -> Iterator[tuple[list[int], Any, Any]]:
    """The numbers of passages of about one length, with their inputs and labels."""
    order = sorted(range(len(passages)), key=lambda number: -len(passages[number].ids))
    budget = _BATCH_TOKENS.get(device.type, _BATCH_TOKENS_ELSEWHERE)
    done = 0
    while done < len(order):
        numbers = order[done : done + max(1, budget // len(passages[order[done]].ids))]
        chosen = [passages[number] for number in numbers]
        labels = [[IGNORE_INDEX] * (len(ids) - 1 - scored) + list(ids[-scored:]) for ids, scored in chosen]
        yield (
            numbers,
            padded([ids[:-1] for ids, _ in chosen], 0, device),
            padded(labels, IGNORE_INDEX, device),
        )
        done += len(numbers)


@torch.no_grad()
def batch_losses(
    model: Any, passages: Sequence[Passage], device: torch.device
) -> Iterator[tuple[int, float]]:
    """How many passages each batch had, and their summed loss. No rank ever holds whole logits."""
    for numbers, tokens, labels in _batches(passages, device):
        yield len(numbers), float(model(tokens, labels=labels, select=labels != IGNORE_INDEX))


@torch.no_grad()
def passage_scores(
    model: Any, passages: Sequence[Passage], device: torch.device
) -> Iterator[tuple[int, float, bool]]:
    """A passage's number, its log-probability, and whether greedy decoding would write it."""
    for numbers, tokens, labels in _batches(passages, device):
        scored = labels != IGNORE_INDEX
        targets, logits = labels[scored], model(tokens, select=scored)
        pieces = zip(logits.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True)
        losses = torch.cat(
            [torch.nn.functional.cross_entropy(x.float(), y, reduction="none") for x, y in pieces]
        )
        counts = [passages[number].scored for number in numbers]
        right = (logits.argmax(1) == targets).cpu().split(counts)
        for number, loss, hits in zip(numbers, losses.cpu().double().split(counts), right, strict=True):
            yield number, -float(loss.sum()), bool(hits.all())


@torch.no_grad()
def segment_losses(
    model: Any, passage: Passage, length: int, device: torch.device
) -> Iterator[tuple[int, float]]:
    """The tokens and the summed loss of each segment, read with the memory of those before."""
    ((_, tokens, labels),) = _batches([passage], device)
    memory = model.empty_memory(1, device)
    for inputs, targets in zip(tokens.split(length, 1), labels.split(length, 1), strict=True):
        loss, memory = model(inputs, labels=targets, memory=memory)
        yield inputs.shape[1], float(loss)
