"""Starting the ranks of one host through torchrun's process manager, and seeing them to their end."""

import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from subprocess import Popen
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from megalm.environment import LAUNCHER_PID, STARTED
from megalm.errors import EXIT_FAILED, EXIT_INTERRUPTED
from megalm.hardware import cpu_cores
from megalm.launch._board import Board, Failure
from megalm.launch._rank import check_gpus, listen_on_loopback
from megalm.launch._watchdog import report
from megalm.signals import STOP_SIGNALS, handle_stop_signals, restore_handlers

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0
# The ranks' watchdogs give the better report, so they get this long to speak first.
_HANG_MARGIN_SECONDS = 15.0


def launch_local(
    arguments: Sequence[str],
    ranks: int,
    *,
    hang_timeout: float,
    max_restarts: int = 0,
    started: float | None = None,
) -> int:
    """Run `python ARGUMENTS` as `ranks` ranks that call `run_as_rank`, and return the job's exit status.

    After a crash or a hang they are started again, up to `max_restarts` times.
    """
    check_gpus(ranks)
    started = started or time.time()
    restarts = 0
    while True:
        attempt = _Attempt(ranks, hang_timeout)
        outcome = attempt.run(arguments, started)
        if isinstance(outcome, int):
            return outcome
        if not outcome.crashed or attempt.signalled or restarts == max_restarts:
            return outcome.status
        restarts += 1
        _log.warning("Restarting from the last checkpoint (restart %d of %d).", restarts, max_restarts)


class _Attempt:
    def __init__(self, ranks: int, hang_timeout: float) -> None:
        self.signalled = False
        self._ranks = ranks
        self._hang_timeout = hang_timeout
        self._store = listen_on_loopback()
        self._board = Board(dist.PrefixStore("attempt0", self._store))
        self._processes: dict[int, Popen[Any]] = {}

    def run(self, arguments: Sequence[str], started: float) -> int | Failure:
        handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
        context: Any = start_processes(
            "rank",
            sys.executable,
            args=dict.fromkeys(range(self._ranks), tuple(arguments)),
            envs={rank: self._environment(rank, started) for rank in range(self._ranks)},
            logs_specs=DefaultLogsSpecs(os.devnull),
        )
        self._processes = {rank: handler.proc for rank, handler in context.subprocess_handlers.items()}
        # torchrun's handlers would kill ranks that need over 30 s to save, so ours take their place.
        restore_handlers(handlers)
        handle_stop_signals(self._forward)
        try:
            return self._watch()
        finally:
            for rank, process in self._processes.items():
                if process.poll() is None:
                    context.subprocess_handlers[rank].close(signal.SIGKILL)
            self._wait_for_exits(10 * _GRACE_SECONDS)
            context.close(signal.SIGKILL, timeout=1)
            restore_handlers(handlers)

    def _environment(self, rank: int, started: float) -> dict[str, str]:
        values = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": self._ranks,
            "LOCAL_WORLD_SIZE": self._ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self._store.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or max(1, cpu_cores() // self._ranks),
            LAUNCHER_PID: os.getpid(),
            STARTED: started,
        }
        return {name: str(value) for name, value in values.items()}

    def _forward(self, received: signal.Signals) -> None:
        self.signalled = True
        for process in self._processes.values():
            process.send_signal(received)

    def _running(self) -> bool:
        return any(process.poll() is None for process in self._processes.values())

    def _watch(self) -> int | Failure:
        progress, since = 0, time.monotonic()
        while (failure := self._board.failure()) is None:
            codes = {rank: process.poll() for rank, process in self._processes.items()}
            if (result := self._board.result()) is not None:  # The work is done, whatever befalls a rank now.
                self._wait_for_exits(10 * _GRACE_SECONDS)
                return result
            if (total := self._board.progress()) != progress or not total:
                progress, since = total, time.monotonic()
            found = self._dead_rank(codes)
            if found is None and time.monotonic() - since > self._hang_timeout + _HANG_MARGIN_SECONDS:
                message = f"Ranks 0 to {self._ranks - 1} have not answered for {self._hang_timeout:g} s."
                found = Failure(EXIT_FAILED, message, crashed=True)
            if found is not None and self._board.claim(found):
                report(found)
            time.sleep(_POLL_SECONDS)
        self._wait_for_exits(_GRACE_SECONDS)
        return failure

    def _dead_rank(self, codes: dict[int, int | None]) -> Failure | None:
        for rank, code in codes.items():
            if code is None:
                continue
            if self.signalled and (-code in STOP_SIGNALS or code == EXIT_INTERRUPTED):
                return Failure(EXIT_INTERRUPTED, "Interrupted before training began.")
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            return Failure(
                EXIT_FAILED, f"Rank {rank} (process {self._processes[rank].pid}) {how}.{hint}", crashed=True
            )
        return None

    def _wait_for_exits(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
