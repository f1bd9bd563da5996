"""A thread that copies metrics.jsonl to Weights & Biases, so that no failure or hang there reaches the run."""

import importlib
import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from megalm.runtime.signals import run_at_exit
from megalm.training.callbacks.trackers import parse_row
from megalm.training.callbacks.wandb_mark import WandbMark, results_of, same_results

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 300.0
_FINISH_SECONDS = 20.0  # Slurm kills a job 30 s after its SIGTERM.
_TEARDOWN_SECONDS = 2.0
_LOGIN_SECONDS = 30

Row = dict[str, Any]


def _stop_service() -> None:
    # wandb exits with the status of a service that was killed.
    with suppress(Exception, SystemExit):
        importlib.import_module("wandb").teardown()


def _read_steps(file: BinaryIO, last_step: float) -> Iterator[Row]:
    """Read on from the file's position, and yield one row with all finite numbers of each step up to `last_step`."""
    merged: Row = {}
    while line := file.readline():
        row = parse_row(line)
        if not line.endswith(b"\n") or (row and row["step"] > last_step):
            file.seek(-len(line), os.SEEK_CUR)
            break
        if not row:
            continue
        if merged and row["step"] != merged["step"]:
            yield merged
            merged = {}
        merged |= {key: value for key, value in row.items() if isinstance(value, int | float)}
    if merged:
        yield merged


class WandbWriter:
    """Sends rows to W&B in a thread. Only `finish` waits, briefly. The folder's next job resends what was lost.

    `open_run(mark)` starts the run, and `log_row(run, row)` sends a step. A training job gives the step `after` which
    it continues. If that is None, only the actions given to `submit` are sent.

    A resume repeats the steps after its checkpoint. If they differ from those that were sent, as after a rollback,
    the run is renamed, and a new one gets all of metrics.jsonl.
    """

    def __init__(
        self,
        folder: Path,
        open_run: Callable[[WandbMark], Any],
        log_row: Callable[[Any, Row], None],
        *,
        after: int | None,
        identity: str = "",
    ) -> None:
        self._open_run, self._log_row = open_run, log_row
        self._mark = WandbMark(folder, identity, resumed=after != 0)
        self._metrics_path = folder.absolute() / "metrics.jsonl"
        self._metrics = None if after is None else self._metrics_path.open("rb")
        self._first_step = after or 0
        self._complete_step = self._first_step
        self._actions: deque[Callable[[Any], None]] = deque()
        self._finishing = threading.Event()
        self._abandoned = self._failed = False
        os.environ.setdefault("WANDB_LOGIN_TIMEOUT", str(_LOGIN_SECONDS))
        with suppress(Exception):  # Here, since two threads that import at once can deadlock.
            importlib.import_module("wandb")
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._thread.start()

    def advance(self, step: int) -> None:
        """Tell the thread that metrics.jsonl now has all rows up to `step`."""
        self._complete_step = step

    def submit(self, action: Callable[[Any], None]) -> None:
        """Have the thread call `action(run)`."""
        self._actions.append(action)

    def finish(self) -> None:
        self._finishing.set()
        try:
            self._thread.join(_FINISH_SECONDS)
        finally:  # A second Ctrl-C may end the wait.
            self._abandoned = self._thread.is_alive()
            if self._abandoned or self._failed:
                # It removes wandb's own exit handler, which would wait for a hung service for ever.
                run_at_exit(_stop_service, timeout=_TEARDOWN_SECONDS)
        if self._abandoned:
            _log.warning(
                "Weights & Biases has not finished after %g s, and may lack the last rows. All are in %s.",
                _FINISH_SECONDS,
                self._metrics_path,
            )

    def _work(self) -> None:
        with self._metrics or nullcontext():
            self._keep_trying()

    def _keep_trying(self) -> None:
        while not self._abandoned:
            is_last_try = self._finishing.is_set()
            try:
                self._send_all()
                return
            except (Exception, SystemExit) as error:
                if not (self._failed or self._abandoned):
                    reason = str(error).strip() or type(error).__name__
                    _log.warning(
                        "Weights & Biases failed, and the run goes on without it for now: %s", reason
                    )
                self._failed = True
            if is_last_try or self._abandoned:
                return
            _stop_service()  # It may be dead, as after a SIGTERM to all processes. The next try starts another.
            self._finishing.wait(_RETRY_SECONDS)

    def _send_all(self) -> None:
        if self._metrics is None:
            run = self._open_run(self._mark)
            for _ in self._polls():
                self._run_actions(run)
            run.finish()
            return
        while not self._send_metrics(self._metrics):
            pass  # Again, to the new run.

    def _send_metrics(self, metrics: BinaryIO) -> bool:
        """Send metrics.jsonl. If the W&B run has rows that the file lacks, switch to a new run and return False."""
        self._check_folder(metrics)
        metrics.seek(0)
        mark = self._mark
        earlier_logs = set(mark.offline_logs())
        run = self._open_run(mark)
        self._check_folder(metrics)
        mark.begin_logs(set(mark.offline_logs()) - earlier_logs)
        last_step = self._send_rows(run, metrics)
        if last_step is None:
            name = run.name
            run.name = f"{name} (rolled back)"
            run.finish()
            self._check_folder(metrics)
            mark.take_new_id()
            _log.info(
                "Weights & Biases has steps that were rolled back, so %s goes on in a new run there.", name
            )
            return False
        disabled = run.settings.mode == "disabled"
        run.finish()
        self._check_folder(metrics)
        mark.note(mark.step if disabled else last_step)
        return True

    def _send_rows(self, run: Any, metrics: BinaryIO) -> int | None:
        """Send rows until the job finishes, and return the last step. Return None if the W&B run has other rows."""
        sent_before, step = self._mark.sent_results(), 0
        for complete_step in self._polls():
            for row in _read_steps(metrics, complete_step):
                step, results = row["step"], results_of(row)
                if (earlier := next(sent_before, None)) is not None:
                    if not same_results(earlier, results):
                        return None
                elif self._first_step < step <= self._mark.step:
                    return None  # Version 0.1.0 sent this step, and kept no journal to compare it with.
                else:
                    self._check_folder(metrics)
                    self._mark.note_sent(results)
                if step > self._mark.step:
                    self._log_row(run, row)
            self._run_actions(run)
        has_later_rows = next(sent_before, None) is not None or self._mark.step > max(step, self._first_step)
        return None if has_later_rows else step

    def _polls(self) -> Iterator[float]:
        """Yield the last step that may be read, at intervals. Once the job finishes, yield infinity and stop."""
        while not self._finishing.is_set():
            yield self._complete_step
            self._finishing.wait(_POLL_SECONDS)
        yield math.inf

    def _run_actions(self, run: Any) -> None:
        while self._actions:
            self._actions.popleft()(run)

    def _check_folder(self, metrics: BinaryIO) -> None:
        """Check before each write that the folder is still this job's. A thread that hung may wake much later."""
        if self._abandoned or not os.path.samestat(os.fstat(metrics.fileno()), self._metrics_path.stat()):
            raise OSError(f"{self._metrics_path} is no longer this job's.")
