"""What a job remembers across its launcher's restarts: when it began, and whether it has ended for good.

torchrun restarts its ranks after any exit status but 0. It cannot tell a crash from a mistake, a divergence or a
request to stop. So a rank notes such an ending in torchrun's log folder, and the ranks of each later attempt repeat it
and exit. That folder belongs to one torchrun process, so the note does not affect the next command.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from megalm.runtime.environment import STARTED, is_under_torchrun
from megalm.runtime.files import replace_file


class FinalExit(NamedTuple):
    status: int
    message: str


def _note_path(name: str) -> Path | None:
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # LOG_FOLDER/attempt_N/LOCAL_RANK/error.json
    if not (error_file and is_under_torchrun()):
        return None
    attempt = Path(error_file).parent.parent
    return attempt.with_name(f"megalm-{name}.json") if attempt.name.startswith("attempt_") else None


def job_start_time() -> float:
    """Return when the job began. A restart by megalm's launcher or by torchrun does not change that."""
    started = float(os.environ.get(STARTED, time.time()))
    with suppress(OSError):
        if path := _note_path("started"):
            if path.exists():
                return float(path.read_text())
            replace_file(path, json.dumps(started), durable=False)
    return started


def forbid_restart(status: int, message: str) -> None:
    """Note that the job ends for a reason that a restart would not fix. Under other launchers it does nothing."""
    with suppress(OSError):
        if (path := _note_path("final-exit")) and not path.exists():
            replace_file(path, json.dumps([status, message]), durable=False)


def earlier_final_exit() -> FinalExit | None:
    """Return what an earlier attempt on this host has noted."""
    path = _note_path("final-exit")
    return FinalExit(*json.loads(path.read_bytes())) if path and path.exists() else None
