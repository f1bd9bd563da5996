"""Whether a replay gives the recorded losses, and if not, whether anything but the hardware could be the cause."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megalm.tools.replay.causes import Conditions
from megalm.tools.replay.history import History
from megalm.tools.replay.records import Row

Status = Literal["reproduced", "hardware_suspect", "inconclusive", "not_recorded"]


class Gaps(NamedTuple):
    """Relative differences."""

    loss: float
    grad_norm: float


class _Precision(NamedTuple):
    tolerance: Gaps  # What another layout or device may change within `_PROMISED_STEPS`.
    with_routing: Gaps  # Rounding also sends a few tokens to other experts.
    roundoff: float  # How much the weights are disturbed to measure the drift.


# From the finest to the coarsest.
_PRECISIONS = {
    "fp32": _Precision(Gaps(1e-4, 1e-4), Gaps(1e-3, 2e-2), 2**-20),
    "tf32": _Precision(Gaps(1e-3, 1e-2), Gaps(3e-3, 5e-2), 2**-11),
    "fp16": _Precision(Gaps(1e-3, 1e-2), Gaps(3e-3, 5e-2), 2**-11),
    "bf16": _Precision(Gaps(3e-3, 3e-2), Gaps(1e-2, 0.1), 2**-8),
    "fp8": _Precision(Gaps(1e-2, 0.1), Gaps(2e-2, 0.2), 2**-6),
}
_SAME_ROUNDING = Gaps(1e-5, 1e-5)  # Where every earlier step has come back bit for bit.
_PROMISED_STEPS = 20
# The tolerance grows with the square root of the steps, up to this factor. Beyond it, the drift is measured.
_MOST_GROWTH = 4
# Rounding alone can set off a spike in unstable training, which one disturbed replay often misses.
_DISTURBANCES = (1, 2, 4)  # In units of the roundoff.
_ABOVE_THE_DRIFT = 10  # A fault is this many times the measured drift,
_ABOVE_EARLIER_GAPS = 3  # it is sudden, whereas chaos grows from step to step,
_STABLE_DRIFT = 2  # and it happens while the drift is within this many times the tolerance.
_STILL_THE_SAME_LOSS = 0.02  # With more drift than this, a replay no longer shows the run's step.


def _coarsest(conditions: Conditions) -> _Precision:
    used = {*conditions.recorded_precisions, *conditions.precisions}
    return [precision for name, precision in _PRECISIONS.items() if name in used][-1]


@dataclass(frozen=True)
class Comparison:
    """A recorded step against its replay. `is_strict` says that it should have come back bit for bit."""

    recorded: Row
    replayed: Row
    gaps: Gaps
    tolerance: Gaps
    is_strict: bool

    @property
    def step(self) -> int:
        return self.recorded.step

    @property
    def agrees(self) -> bool:
        return all(gap <= limit for gap, limit in zip(self.gaps, self.tolerance, strict=True))


@dataclass(frozen=True)
class Verdict:
    status: Status
    comes_back: bool | None  # The loss of the step, or of the next logged one. None if neither is recorded.
    departure: Comparison | None = None  # The first step that differs by more than rounding explains.
    drift: Gaps | None = None  # The largest gaps between the replays, up to the departure or to the end.
    doubts: Sequence[str] = ()


def _gap(first: float, second: float, rounding: float = 0.0) -> float:
    if not (math.isfinite(first) and math.isfinite(second)):
        return math.inf if math.isfinite(first) or math.isfinite(second) else 0.0
    return max(0.0, abs(first - second) - rounding) / (min(abs(first), abs(second)) or 1)


def _gaps(first: Row, second: Row) -> Gaps:
    loss = _gap(first.loss, second.loss, first.rounding)
    if first.grad_norm is None or second.grad_norm is None or not math.isfinite(first.loss):
        return Gaps(loss, 0.0)
    return Gaps(loss, _gap(first.grad_norm, second.grad_norm))


def _largest(*gaps: Gaps) -> Gaps:
    return Gaps(*map(max, zip(*gaps, strict=True)))


def compare(history: History, replayed: Mapping[int, Row], conditions: Conditions) -> list[Comparison]:
    comparisons: list[Comparison] = []
    precision, all_identical = _coarsest(conditions), True
    usual = precision.with_routing if conditions.routes_tokens else precision.tolerance
    for recorded in (row for row in history.rows if row.step in replayed):
        gaps = _gaps(recorded, replayed[recorded.step])
        is_strict = conditions.repeats_exactly and all_identical and bool(comparisons)
        growth = min(_MOST_GROWTH, math.sqrt(max(1, (recorded.step - history.start) / _PROMISED_STEPS)))
        tolerance = _SAME_ROUNDING if is_strict else Gaps(*(growth * limit for limit in usual))
        comparisons.append(Comparison(recorded, replayed[recorded.step], gaps, tolerance, is_strict))
        all_identical &= not any(gaps)
    return comparisons


def noises_for_drift(first: Comparison, conditions: Conditions) -> list[float]:
    """How much each further replay should disturb the weights. `first` is the first step that does not agree."""
    return [0.0] if first.is_strict else [size * _coarsest(conditions).roundoff for size in _DISTURBANCES]


def judge(
    history: History,
    comparisons: Sequence[Comparison],
    others: Sequence[Mapping[int, Row]] = (),
    doubts: Sequence[str] = (),
) -> Verdict:
    """Unless all steps agree, `others` are replays with other rounding, and `doubts` are other possible causes."""
    last = comparisons[-1] if comparisons and comparisons[-1].step >= history.step else None
    comes_back = None if last is None else last.gaps.loss <= last.tolerance.loss
    first = next((own for own in comparisons if not own.agrees), None)
    if first is None:
        return Verdict("reproduced" if last else "not_recorded", comes_back)

    drift, earlier, unexplained = Gaps(0, 0), Gaps(0, 0), None
    for own in comparisons:
        drift = _largest(drift, *(_gaps(own.replayed, rows[own.step]) for rows in others))
        is_stable = all(gap <= _STABLE_DRIFT * limit for gap, limit in zip(drift, own.tolerance, strict=True))
        # Instability takes several steps to get from an ordinary loss to one that is not finite.
        is_stable |= math.isinf(own.gaps.loss) and max(earlier.loss, drift.loss) <= _STILL_THE_SAME_LOSS
        for gap, limit, own_drift, earlier_gap in zip(own.gaps, own.tolerance, drift, earlier, strict=True):
            if gap > max(limit, _ABOVE_THE_DRIFT * own_drift):
                unexplained = unexplained or own
                if is_stable and gap > _ABOVE_EARLIER_GAPS * earlier_gap:
                    status: Status = "inconclusive" if doubts else "hardware_suspect"
                    return Verdict(status, comes_back, unexplained, drift, doubts)
        earlier = _largest(earlier, own.gaps)

    if first.is_strict:
        doubt = "Two equal replays differ from each other, so this machine may be the one at fault."
    elif unexplained or (last and last.gaps.loss > max(last.tolerance.loss, _STILL_THE_SAME_LOSS)):
        doubt = (
            "Training is unstable here, so that small differences in rounding grow large. Only the run's own layout "
            "and kind of device, with deterministic kernels, can repeat it."
        )
    else:
        return (
            Verdict("reproduced", True, None, drift) if last else Verdict("not_recorded", None, None, drift)
        )
    return Verdict("inconclusive", comes_back, unexplained or first, drift, [doubt, *doubts])
