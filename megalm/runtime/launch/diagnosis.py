"""Finding the rank to blame for a hang or a broken connection.

The first rank to notice posts a roll call: a request for every rank's state. Each watchdog answers once, and only the
caller reads the answers, so the load on the store grows linearly with the number of ranks.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import mpu
from megalm.runtime.errors import EXIT_FAILED
from megalm.runtime.launch.flight_recorder import Collectives, count_collectives, write_dumps
from megalm.runtime.launch.status_store import Failure, StatusStore
from megalm.runtime.polling import poll
from megalm.runtime.tree import count_passes

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 3.0
_DUMP_SECONDS = 6.0
ROLL_CALL_SECONDS = _ANSWER_SECONDS + _DUMP_SECONDS
_RANKS_NAMED = 8


@dataclass(frozen=True)
class RankState:
    pipeline_stage: int
    collectives: Collectives


def answer_roll_call(status_store: StatusStore, rank: int) -> None:
    stage = mpu.get_pipeline_parallel_rank() if mpu.model_parallel_is_initialized() else 0
    recorded, (begun, finished) = count_collectives(), count_passes()
    counts = Collectives(recorded.enqueued + begun, recorded.started + begun, recorded.completed + finished)
    status_store.answer(rank, {"pipeline_stage": stage, "collectives": asdict(counts)})


def dump_for_roll_call(status_store: StatusStore, rank: int, folder: Path) -> None:
    write_dumps(folder, rank)
    status_store.count_dumps(add=1)


def collect_answers(status_store: StatusStore) -> dict[int, RankState]:
    """Return the states by rank. It waits the whole period, since a failing rank may still post the real cause."""
    poll(status_store.failure, _ANSWER_SECONDS, _POLL_SECONDS)
    return {
        rank: RankState(answer["pipeline_stage"], Collectives(**answer["collectives"]))
        for rank, answer in status_store.answers().items()
    }


def wait_for_dumps(status_store: StatusStore, expected: int) -> int:
    """Return how many ranks have written their dumps in time."""
    poll(lambda: status_store.count_dumps() >= expected, _DUMP_SECONDS, _POLL_SECONDS)
    return status_store.count_dumps()


def stuck_ranks(states: Mapping[int, RankState]) -> list[int]:
    """Return the rank that the others wait for, or several if the flight recorders cannot tell them apart."""
    # The ranks of one pipeline stage all issue the same collectives, so their counts can be compared.
    furthest: Counter[int] = Counter()
    for state in states.values():
        furthest[state.pipeline_stage] = max(furthest[state.pipeline_stage], state.collectives.enqueued)

    def suspicion(state: RankState) -> tuple[bool, int, int]:
        counts, target = state.collectives, furthest[state.pipeline_stage]
        # A rank with nothing in flight waits for no peer: its host is stuck. Otherwise a GPU is stuck, and how far
        # its host has enqueued says nothing.
        return not counts.in_flight, target - counts.completed, target - counts.started

    highest = max(map(suspicion, states.values()))
    return sorted(rank for rank, state in states.items() if suspicion(state) == highest)


def blame(status_store: StatusStore, ranks: Sequence[int], what: str) -> Failure:
    named = ranks[:_RANKS_NAMED]
    names = ", ".join(f"{rank} ({status_store.location(rank) or 'never seen'})" for rank in named)
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return Failure(EXIT_FAILED, f"Rank {names}{more} {what}.", crashed=True, ranks=tuple(ranks))
