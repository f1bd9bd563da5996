"""What made a step's loss: its samples, sources and layers, each against the steps before it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from data_utils.sampling import IGNORE_INDEX
from megalm.runtime.world import World
from megalm.tasks import TokenTask
from megalm.tasks.causal_lm import decode_with_marks
from megalm.tools.replay.measuring import Measurement, StepWatch

_EXCERPT_TOKENS, _TOKENS_BEFORE = 80, 12
_STANDS_OUT = 1.5  # A norm stands out at this multiple of its usual value, if no earlier step reached it.
_SPIKE_DEVIATIONS, _LEAST_SPIKE = 5, 0.03  # Median absolute deviations, and a share of the median.


@dataclass(frozen=True)
class SampleLoss:
    """`file`, `document` and `token` say where the sample's worst part begins. They count from 0, as does `row`."""

    row: int
    source: str
    loss: float
    share: float  # Of the loss above the usual one, summed over the samples that are above it.
    file: str
    document: int
    token: int | None
    text: str  # With the worst part between ⟦ and ⟧.
    excerpt: str
    encoder_text: str | None


@dataclass(frozen=True)
class SourceLoss:
    source: str
    samples: int
    tokens: int
    loss: float
    usual: float | None  # None if the steps before had no sample of it.
    share: float


@dataclass(frozen=True)
class NormOfLayer:
    layer: str
    norm: float
    usual: float | None
    stands_out: bool

    @property
    def ratio(self) -> float:
        """Infinite for a norm that is not finite."""
        if not math.isfinite(self.norm):
            return math.inf
        return self.norm / self.usual if self.usual else 1.0


@dataclass(frozen=True)
class Explanation:
    """Its losses are the cross entropy per token, without other terms. "Usual" is the median over `compared_with`."""

    loss: float
    usual: float | None
    is_spike: bool
    compared_with: list[int]
    batch: int
    samples_above_usual: int
    samples_for_half: int  # How few samples make half of the excess loss.
    samples: list[SampleLoss]
    sources: list[SourceLoss]
    gradients: list[NormOfLayer]
    outputs: list[NormOfLayer]


def explain(
    task: TokenTask,
    world: World,
    watch: StepWatch,
    now: Measurement,
    before: Sequence[Measurement],
    count: int,
) -> Explanation:
    """Rank the samples of the step that `watch` has measured, and read the worst `count`. Every rank must call it."""
    earlier = [own.mean_loss() for own in before]
    usual = _median(earlier)
    means = now.loss_sums / now.token_counts.clip(min=1)
    level = usual if usual is not None else _median(means[now.token_counts > 0].tolist()) or 0.0
    deviation = _median([abs(loss - level) for loss in earlier]) or 0.0
    highest_usual = level + max(_SPIKE_DEVIATIONS * deviation, _LEAST_SPIKE * level)
    shares = _shares(now.loss_sums - level * now.token_counts)
    order = np.lexsort((-np.nan_to_num(means), -shares)).tolist()
    rows = [row for row in order if now.token_counts[row]][:count]
    losses = watch.losses_by_position(rows)
    passages = world.first(lambda: [_read_sample(task, now.step, row, losses[row], level) for row in rows])
    sources = [
        SourceLoss(
            source,
            now.sources.count(source),
            now.tokens(source),
            now.mean_loss(source),
            _median([own.mean_loss(source) for own in before if own.tokens(source)]),
            float(shares[[own == source for own in now.sources]].sum()),
        )
        for source in dict.fromkeys(now.sources)
    ]
    return Explanation(
        now.mean_loss(),
        usual,
        not now.mean_loss() <= highest_usual,
        [own.step for own in before],
        len(now.sources),
        int((shares > 0).sum()),
        int(np.searchsorted(shares[order].cumsum(), 0.5 - 1e-9)) + 1 if shares.any() else 0,
        [
            SampleLoss(row, now.sources[row], float(means[row]), float(shares[row]), *passage)
            for row, passage in zip(rows, passages, strict=True)
        ],
        sorted(sources, key=lambda source: -source.share),
        _compare_norms(now.gradients, [own.gradients for own in before]),
        _compare_norms(now.outputs, [own.outputs for own in before]),
    )


def _median(values: Sequence[float]) -> float | None:
    finite = list(filter(math.isfinite, values))
    return statistics.median(finite) if finite else None


def _shares(excess: np.ndarray) -> np.ndarray:
    """Each row's share of the excess loss. If some rows are not finite, they share all of it."""
    weights = excess.clip(min=0) if np.isfinite(excess).all() else (~np.isfinite(excess)).astype(float)
    return weights / (weights.sum() or 1)


def _compare_norms(now: Mapping[str, float], before: Sequence[Mapping[str, float]]) -> list[NormOfLayer]:
    norms = []
    for layer, norm in now.items():
        earlier = [own[layer] for own in before if math.isfinite(own.get(layer, math.nan))]
        usual = _median(earlier)
        is_high = usual is not None and norm > max(_STANDS_OUT * usual, *earlier)
        norms.append(NormOfLayer(layer, norm, usual, is_high or not math.isfinite(norm)))
    return norms


def _worst_part(excess: np.ndarray) -> tuple[int, int]:
    """The first and last of the consecutive tokens whose excess loss has the largest sum, or is not finite."""
    if (not_finite := np.flatnonzero(~np.isfinite(excess))).size:
        return int(not_finite[0]), int(not_finite[-1])
    # Ordinary text has no excess on average, so without a cost for each token the part would run on into it.
    sums = np.concatenate([[0], (excess - excess.max() / 8).cumsum()])
    last = int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax())
    return int(sums[: last + 1].argmin()), last


def _read_sample(
    task: TokenTask, step: int, row: int, by_position: Mapping[int, float], usual: float
) -> tuple[str, int, int | None, str, str, str | None]:
    """The last fields of a `SampleLoss`."""
    sample, tokenizer = task.sample(step, row), task.corpora.tokenizer
    scored = sorted(by_position)
    excess = np.array([by_position[position] for position in scored]) - usual
    first, last = _worst_part(excess)
    by_document: dict[tuple[str, int], list[int]] = {}
    for position in scored[first : last + 1]:
        by_document.setdefault(sample.origins[position][:2], []).append(position)
    origin = sample.origins[max(by_document.values(), key=len)[0]]

    # The text is the inputs. A label that is not the next input, such as the last of a document, is put in between.
    ids, marks, length = [int(sample.tokens[0])], [False], scored[-1] + 1
    for position, label in enumerate(sample.labels[:length].tolist()):
        following = sample.tokens[position + 1 : length][:1].tolist()
        added = list(dict.fromkeys(token for token in (label, *following) if token != IGNORE_INDEX))
        ids += added
        marks += [scored[first] <= position <= scored[last]] * len(added)

    def decode(start: int, stop: int) -> str:
        return decode_with_marks(tokenizer, np.array(ids[start:stop]), np.array(marks[start:stop]))

    start = max(0, min(marks.index(True) - _TOKENS_BEFORE, len(ids) - _EXCERPT_TOKENS))
    stop = start + _EXCERPT_TOKENS
    excerpt = "…" * (start > 0) + decode(start, stop) + "…" * (stop < len(ids))
    encoder_text = None if sample.encoder_tokens is None else tokenizer.decode(sample.encoder_tokens)
    return (*origin, decode(0, len(ids)), excerpt, encoder_text)
