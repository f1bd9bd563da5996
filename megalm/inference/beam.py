"""Beam search with a KV cache. Its results match transformers', and a finished line leaves the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.config import Search
from megalm.inference.decoding import anyone, padded
from megalm.inference.sampling import penalize_repeats_
from megalm.inference.stepper import LAST
from megalm.nn.kv_cache import KVCache
from megalm.runtime.errors import RunFailed


class Hypothesis(NamedTuple):
    """A finished beam. `ids` exclude the prompt and the end token. `cut` means that it hit the length limit."""

    score: float
    ids: list[int]
    cut: bool = False


@dataclass(frozen=True)
class Rules:
    """The settings of a beam search that come from the model, and not from the user.

    prompt: the decoder's first tokens. All but the first count as generated, with a probability of 1.
    ends_by_force: at the maximum length, the end token is forced, with a probability of 1.
    unscored: how many of the prompt's tokens the length penalty ignores, as it does for a decoder-only model.
    """

    layers: int
    prompt: list[int]
    end: int
    positions: float = math.inf
    banned: Sequence[int] = ()
    ends_by_force: bool = False
    unscored: int = 0


@dataclass
class _Line:
    """The search for one source. Its length limits include the prompt, except for the prompt's first token."""

    fewest: int
    most: int
    finished: list[Hypothesis] = field(default_factory=list)


def _length(setting: float, source: Sequence[int]) -> int:
    return int(-setting if setting < 0 else setting * len(source))


@torch.no_grad()
def beam_search(
    model: Any,
    sources: Sequence[Sequence[int]],
    search: Search,
    rules: Rules,
    device: torch.device,
    in_step_with: dist.ProcessGroup | None = None,
) -> list[list[Hypothesis]]:
    """Return each source's hypotheses, best first. `in_step_with` is as in `decode_steps`."""
    shortest = len(rules.prompt)
    lines = [
        _Line(
            _length(search.min_length, ids),
            int(min(max(_length(search.max_length, ids), shortest), rules.positions)),
        )
        for ids in sources
    ]
    source = padded(sources or [[0]], -1, device)
    real, inputs = source >= 0, source.clamp(min=0)
    encoded = model(inputs, None, real)
    idle = (inputs[:1], inputs[:1, :1], real[:1]), encoded[:1]

    live, cache = list(lines), KVCache(rules.layers)
    tokens = written = torch.tensor([rules.prompt] * len(source), device=device)  # [lines x beams, length]
    scores = torch.zeros(len(source), 1, device=device)  # [lines, beams]. There is one beam at first.
    while anyone(bool(live), in_step_with, device):
        if not live:
            model(*idle[0], encoded=idle[1], select=LAST)
            continue
        logits = model(inputs, tokens, real, encoded=encoded, cache=cache, select=LAST).float()
        totals = _log_probabilities(logits, written, source, live, search, rules).add_(scores.view(-1, 1))
        totals = totals.view(len(live), -1)
        best, places = totals.topk(min(2 * search.beam, totals.shape[1]))
        if mpu.get_model_parallel_world_size() > 1:  # Ranks that disagreed once would hang or write nonsense.
            both = torch.stack([best.double(), places.double()])
            dist.broadcast(both, mpu.get_model_parallel_src_rank(), group=mpu.get_model_parallel_group())
            best, places = both[0].float(), both[1].long()
        first_rows = torch.arange(len(live), device=device).unsqueeze(1) * scores.shape[1]
        rows = first_rows + places // logits.shape[1]
        candidates = places % logits.shape[1]
        # At most one candidate of each beam is the end token, so at least `beam` candidates continue.
        going_on = (candidates == rules.end).int().argsort(dim=1, stable=True)[:, : search.beam]
        scores = best.masked_fill(candidates == rules.end, -math.inf).gather(1, going_on)
        kept = _settle(live, best, rows, candidates, scores, written, search, rules)
        rows, tokens = rows.gather(1, going_on), candidates.gather(1, going_on)
        remaining = torch.tensor(kept, dtype=torch.int64, device=device) if len(kept) < len(live) else None
        if remaining is not None:
            live = [live[number] for number in kept]
            rows, tokens, scores, source, inputs, real, encoded = (
                x[remaining] for x in (rows, tokens, scores, source, inputs, real, encoded)
            )
        cache.select(rows.flatten(), remaining)
        tokens = tokens.reshape(-1, 1)
        written = torch.cat([written[rows.flatten()], tokens], 1)
    return [line.finished for line in lines]


def _log_probabilities(
    logits: Tensor, written: Tensor, source: Tensor, live: Sequence[_Line], search: Search, rules: Rules
) -> Tensor:
    beams, length = len(logits) // len(live), written.shape[1]
    if search.repetition_penalty != 1 and search.beam == 1:  # Greedy search penalizes the raw logits.
        penalize_repeats_(logits, written, search.repetition_penalty)
    scores = logits.log_softmax(1)
    if search.repetition_penalty != 1 and search.beam > 1:
        penalize_repeats_(scores, written, search.repetition_penalty)
    _ban_ngrams_(scores, written, written, search.no_repeat_ngram)
    if search.no_source_ngram:
        _ban_ngrams_(scores, written, source.repeat_interleave(beams, 0), search.no_source_ngram)
    by_line = scores.view(len(live), beams, -1)
    if rules.banned:
        scores[:, list(rules.banned)] = -math.inf
    if too_short := [number for number, line in enumerate(live) if length <= line.fewest]:
        by_line[too_short, :, rules.end] = -math.inf
    if rules.ends_by_force and (last := [number for number, line in enumerate(live) if length >= line.most]):
        by_line[last] = -math.inf
        by_line[last, :, rules.end] = 0
    return scores


def _ban_ngrams_(scores: Tensor, written: Tensor, seen: Tensor, size: int) -> None:
    """Ban each token that would complete an n-gram of this `size` that occurs in `seen`, which is padded with -1."""
    if not 0 < size <= min(seen.shape[1], written.shape[1] + 1):
        return
    runs = seen.unfold(1, size, 1)  # [rows, places, size]
    last_tokens = written[:, None, written.shape[1] + 1 - size :]
    repeats = (runs[..., :-1] == last_tokens).all(2) & (runs[..., -1] >= 0)
    scores.scatter_add_(1, runs[..., -1].clamp(min=0), torch.where(repeats, -math.inf, 0.0))


def _settle(
    live: Sequence[_Line],
    best: Tensor,
    rows: Tensor,
    candidates: Tensor,
    scores: Tensor,
    written: Tensor,
    search: Search,
    rules: Rules,
) -> list[int]:
    """Record the hypotheses that finish in this step, and return the indices of the lines that continue."""
    length, texts, kept = written.shape[1], None, []
    norm = (length - rules.unscored) ** search.length_penalty
    tables = (table[:, : search.beam].tolist() for table in (best, rows, candidates))
    for number, (line, best_running, *own) in enumerate(
        zip(live, scores[:, 0].tolist(), *tables, strict=True)
    ):
        for total, row, token in zip(*own, strict=True):
            if math.isnan(total):
                raise RunFailed("The model's logits are not finite. If it runs in fp16, try bf16 or fp32.")
            if (token == rules.end or length >= line.most) and total > -math.inf:
                texts = texts or written[:, len(rules.prompt) :].tolist()
                cut = token != rules.end or (rules.ends_by_force and length >= line.most)
                line.finished.append(
                    Hypothesis(total / norm, texts[row] + [token] * (token != rules.end), cut)
                )
        line.finished[:] = sorted(line.finished, key=lambda hypothesis: -hypothesis.score)[: search.beam]
        enough = len(line.finished) == search.beam and (
            search.early_stopping or search.beam == 1 or best_running / norm <= line.finished[-1].score
        )
        if not enough and length < line.most and best_running > -math.inf:
            kept.append(number)
    return kept
