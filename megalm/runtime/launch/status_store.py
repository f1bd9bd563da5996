"""The job's status, in its rendezvous store: who is alive, and who failed first and why."""

import json
import math
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist

from megalm.runtime.polling import poll

_FAILURE, _PROGRESS, _RESULT = "megalm/failure", "megalm/progress", "megalm/result"
_REPORTED = "megalm/reported"
# Added to the progress counter before a failure or a roll call is posted, so that one request shows a rank both the
# progress and whether there is anything else to read. Progress alone would take 4,096 ranks 17 years to reach it.
_ALARM = 2**42
# Ranks that wait at a barrier poll it about this often a second in all, and each at least once a second.
_BARRIER_POLLS_PER_SECOND = 2000


@dataclass(frozen=True)
class Failure:
    """Why a job ended. `crashed` means that a restart may help, and `ranks` are those at fault.

    If `again` is set, the job does not end: each rank restarts in place, with those environment variables.
    """

    status: int
    message: str
    crashed: bool = False
    ranks: tuple[int, ...] = ()
    again: dict[str, str] | None = None


def _as_runs(ranks: Sequence[int]) -> list[list[int]]:
    """The start and stop of each run of consecutive ranks. Every rank reads a failure, which may blame thousands."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank:
            runs[-1][1] += 1
        else:
            runs.append([rank, rank + 1])
    return runs


class StatusStore:
    """Reads and writes the job's status. Its calls raise `torch.distributed.DistError` once the store is gone.

    A rank gives its `round`, the count of in-place restarts. A launcher gives none, and so never sees those
    restarts.
    """

    def __init__(self, store: dist.Store, round: int | None = None) -> None:
        self._store = store
        self._round = f"megalm/round/{round}"
        self._again = f"{self._round}/again"

    def claim(self, failure: Failure) -> bool:
        """Post a failure, and return whether it is the job's first. The caller must then report it to the user."""
        if self._store.check([self._again]):
            return False
        posted = {**asdict(failure), "ranks": _as_runs(failure.ranks)}
        return self._set_once(self._again if failure.again else _FAILURE, posted)

    def confirm_report(self) -> None:
        """Say that the failure's message has been printed."""
        self._store.set(_REPORTED, "yes")

    def wait_for_report(self, seconds: float) -> None:
        poll(lambda: self._store.check([_REPORTED]), seconds)

    def failure(self) -> Failure | None:
        posted = self._read(_FAILURE) or self._read(self._again)
        if posted is None:
            return None
        ranks = tuple(rank for start, stop in posted["ranks"] for rank in range(start, stop))
        return Failure(posted["status"], posted["message"], posted["crashed"], ranks, posted["again"])

    def heartbeat(self, made_progress: bool) -> tuple[int, bool]:
        """Return `progress`, and whether there may be a failure or a roll call. It takes one request."""
        alarms, progress = divmod(self._store.add(_PROGRESS, int(made_progress)), _ALARM)
        return progress, alarms > 0

    def progress(self) -> int:
        """Return a counter that grows while any rank's heartbeat reports progress."""
        return self.heartbeat(made_progress=False)[0]

    def count_arrivals(self, add: int = 0) -> int:
        """How many ranks have started to join the job."""
        return self._store.add(f"{self._round}/arrivals", add)

    def post_location(self, rank: int, location: str) -> None:
        self._store.set(f"megalm/location/{rank}", json.dumps(location))

    def location(self, rank: int) -> str | None:
        return self._read(f"megalm/location/{rank}")

    def call_roll(self, dump_folder: str | None) -> bool:
        """Ask all ranks for their state, and return whether this call is the first. Its caller reads the answers."""
        return self._set_once(f"{self._round}/roll_call", {"dump_folder": dump_folder})

    def roll_call(self) -> dict[str, Any] | None:
        return self._read(f"{self._round}/roll_call")

    def answer(self, rank: int, state: dict[str, Any]) -> None:
        line = json.dumps([rank, state]) + "\n"
        self._store.append(f"{self._round}/answers", line)  # type: ignore[attr-defined]

    def answers(self) -> dict[int, dict[str, Any]]:
        key = f"{self._round}/answers"
        return dict(map(json.loads, self._store.get(key).splitlines())) if self._store.check([key]) else {}

    def count_dumps(self, add: int = 0) -> int:
        """How many ranks have written the dumps that the roll call asked for."""
        return self._store.add(f"{self._round}/dumps", add)

    def barrier(self, name: str, size: int) -> None:
        """Wait for all ranks. It needs no process group, which a user's script may have destroyed."""
        self._store.add(f"megalm/{name}", 1)
        interval = min(max(0.05, size / _BARRIER_POLLS_PER_SECOND), 1.0)
        poll(lambda: self._store.add(f"megalm/{name}", 0) >= size, math.inf, interval)

    def post_result(self, status: int) -> None:
        self._store.set(_RESULT, json.dumps(status))

    def result(self) -> int | None:
        return self._read(_RESULT)

    def _set_once(self, key: str, value: dict[str, Any]) -> bool:
        self._store.add(_PROGRESS, _ALARM)
        text = json.dumps({"id": uuid.uuid4().hex, **value})  # The id tells equal values of two ranks apart.
        return self._store.compare_set(key, "", text).decode() == text

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None
