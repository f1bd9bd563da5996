"""Makes rank 0 of a job tell the fault campaign what it is doing. The job imports it with `--import`.

It only observes. Each mark is a line of JSON, written to the named pipe in the variable FAULT_MARKS.
"""

import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any

from megalm.checkpoint import CheckpointFolder, CheckpointWriter
from megalm.checkpoint.remote import RemoteStore
from megalm.checkpoint.uploading import Uploader
from megalm.training import Loop
from megalm.training.run import job
from megalm.training.run.remote import RemoteRun

PIPE = "FAULT_MARKS"


def _mark(kind: str, subject: str | int) -> None:
    if os.environ.get("RANK") == "0" and PIPE in os.environ:
        with open(os.environ[PIPE], "w") as pipe:
            pipe.write(json.dumps([kind, subject, time.monotonic()]) + "\n")


def _observe(owner: Any, name: str, before: Callable[..., None], after: Callable[..., None]) -> None:
    """Call `before` and `after` around a function, with its positional arguments. An error skips `after`."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def observed(*arguments: Any, **options: Any) -> Any:
        before(*arguments)
        result = function(*arguments, **options)
        after(*arguments)
        return result

    setattr(owner, name, observed)


def _nothing(*arguments: Any) -> None:
    pass


def _before_loop(loop: Loop) -> None:
    _mark("end", "start-up")
    _mark("end", "phase border")
    _mark("trains from", loop.progress.step)


def _after_loop(loop: Loop) -> None:
    if loop.progress.step == loop.phase_end:
        _mark("begin", "phase border")


def _after_commit(folder: CheckpointFolder, staging: Any, step: int) -> None:
    if folder.path.name == "checkpoints":  # The frozen weights have a folder of their own.
        _mark("on disk", step)


for _activity, (_owner, _name) in {
    "resume": (job, "load_state"),
    "step": (Loop, "_step"),
    "save": (CheckpointWriter, "_write"),
    "pruning": (CheckpointFolder, "prune"),
    "fetch": (RemoteRun, "fetch"),
    "upload": (Uploader, "_advance"),
    "remote commit": (RemoteStore, "commit"),
    "remote pruning": (RemoteStore, "delete_unlisted"),
}.items():
    _observe(
        _owner,
        _name,
        lambda *_, activity=_activity: _mark("begin", activity),
        lambda *_, activity=_activity: _mark("end", activity),
    )
_observe(Loop, "run", _before_loop, _after_loop)
_observe(CheckpointFolder, "commit", _nothing, _after_commit)
_observe(RemoteStore, "add", _nothing, lambda store, run_id, step, *_: _mark("in store", step))
