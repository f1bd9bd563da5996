"""The job's status, in its rendezvous store: who is alive, and who failed first and why."""

import json
import time
import uuid
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist

_FAILURE, _PROGRESS, _RESULT = "megalm/failure", "megalm/progress", "megalm/result"
_REPORTED = "megalm/reported"
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Failure:
    """`crashed` means that a restart may help. `ranks` are those at fault.

    With `again`, the job does not end: each rank starts anew, with those variables.
    """

    status: int
    message: str
    crashed: bool = False
    ranks: tuple[int, ...] = ()
    again: dict[str, str] | None = None


class StatusStore:
    """Its calls raise `torch.distributed.DistError` once the store's host is gone.

    A rank gives its `round`. A launcher has none, and never learns that its ranks start again.
    """

    def __init__(self, store: dist.Store, round: int | None = None) -> None:
        self._store = store
        self._round = f"megalm/round/{round}"
        self._again = f"{self._round}/again"

    def claim(self, failure: Failure) -> bool:
        """Post a failure. Only the first claim succeeds, and its maker tells the user."""
        if self._store.check([self._again]):
            return False
        text = json.dumps({"id": uuid.uuid4().hex, **asdict(failure)})
        return self._store.compare_set(self._again if failure.again else _FAILURE, "", text).decode() == text

    def confirm_report(self) -> None:
        """Say that the failure's message has been printed."""
        self._store.set(_REPORTED, "yes")

    def wait_for_report(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._store.check([_REPORTED]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def failure(self) -> Failure | None:
        posted = self._read(_FAILURE) or self._read(self._again)
        return posted and Failure(
            posted["status"], posted["message"], posted["crashed"], tuple(posted["ranks"]), posted["again"]
        )

    def progress(self, made: bool = False) -> int:
        """A number that grows while any rank makes progress."""
        return self._store.add(_PROGRESS, int(made))

    def post_location(self, rank: int, location: str) -> None:
        self._store.set(f"megalm/location/{rank}", json.dumps(location))

    def location(self, rank: int) -> str | None:
        return self._read(f"megalm/location/{rank}")

    def call_roll(self, dump_folder: str | None) -> bool:
        """Ask all ranks for their state. Only the first call succeeds, and its maker reads the answers."""
        text = json.dumps({"id": uuid.uuid4().hex, "dump_folder": dump_folder})
        return self._store.compare_set(f"{self._round}/roll_call", "", text).decode() == text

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

    def meet(self, name: str, size: int) -> None:
        """Wait for all ranks. It needs no process group, which a user's script may have destroyed."""
        arrived = self._store.add(f"megalm/{name}", 1)
        while arrived < size:
            time.sleep(_POLL_SECONDS)
            arrived = self._store.add(f"megalm/{name}", 0)

    def post_result(self, status: int) -> None:
        self._store.set(_RESULT, json.dumps(status))

    def result(self) -> int | None:
        return self._read(_RESULT)

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None
