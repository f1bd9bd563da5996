"""Whether a replay gives the recorded losses, and if not, whether anything but the hardware could be the cause."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megalm.config import Config
from megalm.tools.replay.history import History
from megalm.tools.replay.records import Job, Row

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
_MOST_GROWTH = (
    4  # The tolerance grows with the square root of the steps. Beyond this factor, the drift is measured.
)
_ABOVE_THE_DRIFT = 10  # A fault is this many times the measured drift,
_ABOVE_EARLIER_GAPS = 3  # and it is sudden, whereas chaos grows from step to step.
_STILL_THE_SAME_LOSS = 0.02  # With more drift than this, a replay no longer shows the run's step.


@dataclass(frozen=True)
class Conditions:
    """How the replay's rounding relates to the run's. The precisions are keys of `_PRECISIONS`."""

    recorded_precisions: Sequence[str]
    precisions: Sequence[str]
    routes_tokens: bool
    same_setting: bool  # The layout, the micro-batch, the device, the kernels and the versions.
    is_deterministic: bool

    @property
    def coarsest(self) -> _Precision:
        used = {*self.recorded_precisions, *self.precisions}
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
    comes_back: (
        bool | None
    )  # Whether the loss of the step does, or that of the next logged one. None if neither is.
    departure: Comparison | None = None  # The first step that differs by more than rounding explains.
    drift: Gaps | None = None  # The largest gaps between two replays, up to the departure or to the end.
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


def _larger(first: Gaps, second: Gaps) -> Gaps:
    return Gaps(*map(max, first, second))


def compare(history: History, replayed: Mapping[int, Row], conditions: Conditions) -> list[Comparison]:
    precision, comparisons, all_identical = conditions.coarsest, [], True
    usual = precision.with_routing if conditions.routes_tokens else precision.tolerance
    for recorded in (row for row in history.rows if row.step in replayed):
        gaps = _gaps(recorded, replayed[recorded.step])
        repeats = conditions.same_setting and conditions.is_deterministic
        is_strict = repeats and all_identical and bool(comparisons)
        growth = min(_MOST_GROWTH, math.sqrt(max(1, (recorded.step - history.start) / _PROMISED_STEPS)))
        tolerance = _SAME_ROUNDING if is_strict else Gaps(*(growth * limit for limit in usual))
        comparisons.append(Comparison(recorded, replayed[recorded.step], gaps, tolerance, is_strict))
        all_identical &= not any(gaps)
    return comparisons


def noise_for_drift(comparisons: Sequence[Comparison], conditions: Conditions) -> float | None:
    """How much a second replay should disturb the weights. It is None if the first has settled the matter."""
    first = next((own for own in comparisons if not own.agrees), None)
    if first is None:
        return None
    return 0.0 if first.is_strict else conditions.coarsest.roundoff


def judge(
    history: History,
    comparisons: Sequence[Comparison],
    second: Mapping[int, Row] | None,
    doubts: Sequence[str],
) -> Verdict:
    """`second` is a replay with other rounding, if one was needed and could be made. `doubts` are other causes."""
    last = comparisons[-1] if comparisons and comparisons[-1].step >= history.step else None
    comes_back = None if last is None else last.gaps.loss <= last.tolerance.loss
    first = next((own for own in comparisons if not own.agrees), None)
    if first is None:
        return Verdict("not_recorded" if last is None else "reproduced", comes_back)
    if second is None:
        return Verdict("inconclusive", comes_back, first, None, doubts)

    drift, earlier, gradual = Gaps(0, 0), Gaps(0, 0), None
    for own in comparisons:
        drift = _larger(drift, _gaps(own.replayed, second[own.step]))
        for gap, limit, own_drift, earlier_gap in zip(own.gaps, own.tolerance, drift, earlier, strict=True):
            if gap > max(limit, _ABOVE_THE_DRIFT * own_drift):
                if gap > _ABOVE_EARLIER_GAPS * earlier_gap:
                    status: Status = "inconclusive" if doubts else "hardware_suspect"
                    return Verdict(status, comes_back, gradual or own, drift, doubts)
                gradual = gradual or own
        earlier = _larger(earlier, own.gaps)

    if first.is_strict:
        doubt = "Two equal replays differ from each other, so this machine may be the one at fault."
    elif gradual:
        doubt = "The losses drift apart gradually, as they do where training is chaotic. A fault is sudden."
    elif last is None or last.gaps.loss <= max(last.tolerance.loss, _STILL_THE_SAME_LOSS):
        return Verdict("not_recorded" if last is None else "reproduced", last and True, None, drift)
    else:
        doubt = (
            "Training is chaotic here: rounding alone moves the loss about as far. Only the run's own layout and "
            "devices, with deterministic kernels, can repeat it."
        )
    return Verdict("inconclusive", comes_back, gradual or first, drift, [doubt, *doubts])


def other_causes(
    history: History, comparisons: Sequence[Comparison], conditions: Conditions, config: Config, own: Job
) -> Iterator[str]:
    """The known reasons, other than the hardware, for which the replay may depart. `own` is the replay's job."""
    first = next(comparison for comparison in comparisons if not comparison.agrees)
    so_far, jobs = [each for each in comparisons if each.step <= first.step], history.jobs
    if set(conditions.precisions) != set(conditions.recorded_precisions):
        then, now = (" and ".join(names) for names in (conditions.recorded_precisions, conditions.precisions))
        yield f"The run was in {then}, and the replay is in {now}."
    if not all(job.job for job in jobs):
        yield (
            "The run has no job-history.jsonl for these steps, so its config, its data or its version of megalm may "
            "have been another."
        )
    elif versions := {job.setting.get("megalm") for job in jobs} - {own.setting["megalm"]}:
        yield f"The run was trained by megalm {versions.pop()}, and this is {own.setting['megalm']}."
    for each in so_far:
        if each.recorded.lr is not None and _gap(each.recorded.lr, each.replayed.lr or 0) > 1e-6:
            yield f"The learning rate of step {each.step:,} was {each.recorded.lr:g}, and is {each.replayed.lr:g}."
            break
    if callbacks := [name for job in jobs for name in job.config.get("run", {}).get("callbacks") or ()]:
        yield f"The run had the callback {callbacks[0]}, which may have changed it. A replay runs no callbacks."
    if first.is_strict:  # Whatever follows would have shown in the earlier steps.
        return

    if config.model.attention_dropout_p and not conditions.same_setting and not conditions.is_deterministic:
        yield (
            "Without train.exact, a GPU's attention dropout depends on the layout and the kernels. Only the run's "
            "own layout and devices repeat it, with train.compile=true if the run was compiled."
        )
    overflows = [
        (each.recorded.skipped == "overflow") != (each.replayed.skipped == "overflow") for each in so_far
    ]
    if "fp16" in conditions.recorded_precisions and (
        any(overflows) or len(so_far) < first.step - history.start
    ):
        yield "In fp16, rounding decides which steps overflow and are skipped, and they may have been others."
    if config.optim.name == "adamw_8bit" and not conditions.same_setting:
        yield "8-bit AdamW magnifies the rounding of another layout or device."
    if config.model.has_registered_parts or config.loss.terms or config.optim.is_registered:
        yield "The run has parts of your own, whose code may have changed or may depend on the layout."
    loaded = config.loss.parent or (config.model.init_from if history.checkpoint is None else None)
    if loaded and first is comparisons[0]:
        yield f"No step comes back, so {loaded} may no longer hold the weights that the run loaded."
