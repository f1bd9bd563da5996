"""What a pipeline schedule costs in idle time and in memory. Both are read from the schedules that a run follows."""

import functools
from collections import Counter
from typing import NamedTuple

from megalm.parallel.schedules import SCHEDULES, finish_times


class InFlight(NamedTuple):
    """The passes whose tensors a rank holds at one moment, as multiples of one micro-batch in all its stages.

    `forward` passes keep their activations. `deferred` backward passes keep the operands of their weight gradients.
    """

    forward: float
    deferred: float


def _shortened(ranks: int, micro_batches: int) -> int:
    """Each further group of `ranks` micro-batches only repeats the steady state, so there is no need to follow it."""
    return min(micro_batches, 2 * ranks + micro_batches % ranks)


def idle_time(schedule: str, ranks: int, stages: int, micro_batches: int) -> float:
    """Return a rank's idle time over its busy time, if all stages are equal."""
    busy = 3 * stages // ranks * micro_batches
    return _idle_units(schedule, ranks, stages, _shortened(ranks, micro_batches)) / busy


@functools.cache
def _idle_units(schedule: str, ranks: int, stages: int, micro_batches: int) -> int:
    orders = [SCHEDULES[schedule](rank, ranks, stages, micro_batches) for rank in range(ranks)]
    return max(finish_times(orders, stages).values()) - 3 * stages // ranks * micro_batches


def most_in_flight(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[InFlight]:
    """Return the moments at which a rank may hold the most: all but those that another exceeds in both counts."""
    return _most_in_flight(schedule, rank, ranks, stages, _shortened(ranks, micro_batches))


@functools.cache
def _most_in_flight(schedule: str, rank: int, ranks: int, stages: int, micro_batches: int) -> list[InFlight]:
    order = SCHEDULES[schedule](rank, ranks, stages, micro_batches)
    split = {work._replace(kind="backward") for work in order if work.kind == "weights"}
    most_deferred: Counter[int] = Counter()  # By the number of forward passes in flight.
    forward = deferred = 0
    for work in order:
        forward += {"forward": 1, "backward": -1, "weights": 0}[work.kind]
        deferred += (work in split) - (work.kind == "weights")
        most_deferred[forward] = max(most_deferred[forward], deferred)
    own_stages, moments = stages // ranks, list[InFlight]()
    for forward, deferred in sorted(most_deferred.items(), reverse=True):
        if not moments or deferred / own_stages > moments[-1].deferred:
            moments.append(InFlight(forward / own_stages, deferred / own_stages))
    return moments
