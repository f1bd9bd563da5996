"""How much of each kind of collective runs beside compute kernels, from the events of a profiler's Chrome trace."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Interval = tuple[float, float]
Event = Mapping[str, Any]

MEASURED_STEP = "measured step"  # The name of the annotation to which the trace is cut.
ALL = "All"
# A collective is of the first kind whose pattern its name holds, in lower case and without underscores.
_KINDS = {
    "All-gather": "allgather",
    "Reduce-scatter": "reducescatter",
    "All-reduce": "allreduce",
    "All-to-all": "alltoall",
    "Send and receive": "send|recv",
    "Broadcast": "broadcast",
}
KINDS = [*_KINDS, "Other", ALL]


class Overlap(NamedTuple):
    """For how long a collective of some kind was running, and for how much of that a compute kernel was too."""

    milliseconds: float
    hidden_milliseconds: float


def covered(intervals: Iterable[Interval]) -> float:
    """The length of the union of the intervals. One that does not end after its start is empty."""
    length, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        if end > (start := max(start, reached)):
            length, reached = length + end - start, end
    return length


def time_and_hidden_time(
    collectives: Sequence[Interval], compute: Sequence[Interval], window: Interval
) -> tuple[float, float]:
    """How much of `window` the collectives cover, and how much of it both they and the compute kernels cover."""

    def within_window(intervals: Iterable[Interval]) -> float:
        return covered((max(start, window[0]), min(end, window[1])) for start, end in intervals)

    time = within_window(collectives)
    exposed = within_window([*collectives, *compute]) - within_window(compute)
    return time, min(max(time - exposed, 0.0), time)  # The limits only catch rounding errors.


def _kind(event: Event) -> str:
    """NCCL runs an all-to-all as a SendRecv kernel, so the name that torch adds comes before the kernel's own."""
    for name in (event.get("args", {}).get("Collective name", ""), event["name"]):
        for kind, pattern in _KINDS.items():
            if re.search(pattern, name.lower().replace("_", "")):
                return kind
    return "Other"


def _collectives_and_compute(events: Sequence[Event], step: Event) -> tuple[list[Event], list[Event]]:
    if kernels := [event for event in events if event["cat"] == "kernel"]:
        return (
            [kernel for kernel in kernels if kernel["name"].startswith("nccl")],
            [kernel for kernel in kernels if not kernel["name"].startswith("nccl")],
        )
    # On the CPU, the operators of the training thread stand in for kernels. gloo's threads run operators too.
    return (
        [event for event in events if event["name"].startswith("gloo:")],
        [event for event in events if event["name"].startswith("aten::") and event["tid"] == step["tid"]],
    )


def overlaps(trace_events: Iterable[Event]) -> dict[str, Overlap]:
    """Each kind of collective that runs within the measured step, and `ALL` of them together."""
    events = [event for event in trace_events if event.get("ph") == "X"]  # These have a start and a duration.
    (step,) = [own for own in events if (own["cat"], own["name"]) == ("user_annotation", MEASURED_STEP)]

    def interval(event: Event) -> Interval:
        start = event["ts"] - step["ts"]
        return start / 1000, (start + event["dur"]) / 1000

    collectives, kernels = _collectives_and_compute(events, step)
    by_kind, compute = defaultdict(list), list(map(interval, kernels))
    for event in collectives:
        for kind in (_kind(event), ALL):
            by_kind[kind].append(interval(event))
    found = {
        kind: Overlap(*time_and_hidden_time(own, compute, interval(step))) for kind, own in by_kind.items()
    }
    return {kind: overlap for kind, overlap in found.items() if overlap.milliseconds}
