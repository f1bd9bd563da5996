"""Starting the ranks of one host with torchrun's process manager, and monitoring them until they exit."""

import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from subprocess import Popen
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from megalm.runtime.environment import LAUNCHER_PID, LOOPBACK, STARTED
from megalm.runtime.errors import EXIT_FAILED, EXIT_INTERRUPTED
from megalm.runtime.files import raise_open_file_limit
from megalm.runtime.hardware import cpu_cores
from megalm.runtime.launch.devices import check_gpus
from megalm.runtime.launch.network import ONLY_ATTEMPT, open_store
from megalm.runtime.launch.status_store import Failure, StatusStore
from megalm.runtime.launch.watchdog import report
from megalm.runtime.polling import poll
from megalm.runtime.signals import STOP_SIGNALS, handle_stop_signals, restore_handlers

_STORE_TIMEOUT = timedelta(seconds=20)  # The store is up before another host is told of it.
_HOSTS_DONE = "megalm/parted"
_POLL_SECONDS = 0.05
_GRACE_SECONDS, _LONG_GRACE_SECONDS = 3.0, 30.0
# The ranks' watchdogs give a better report of a hang, so they get this head start.
_HANG_MARGIN_SECONDS = 15.0


class HostRanks:
    """One attempt at running this host's `ranks`, in a job of `size` ranks. The host of rank 0 serves the store."""

    def __init__(
        self,
        ranks: range,
        size: int,
        hang_timeout: float,
        address: str = LOOPBACK,
        port: int = 0,
        store_timeout: timedelta = _STORE_TIMEOUT,
    ) -> None:
        check_gpus(len(ranks))
        raise_open_file_limit()  # The store holds two sockets for each rank of the job.
        self.signalled = False
        self._ranks, self._size = ranks, size
        self._hang_timeout = hang_timeout
        self._address = address
        self._store = open_store(address, port, host=0 in ranks, timeout=store_timeout)
        self.port = self._store.port
        self._status_store = StatusStore(dist.PrefixStore(ONLY_ATTEMPT, self._store))
        self._processes: dict[int, Popen[Any]] = {}

    def run(self, arguments: Sequence[str], started: float) -> int | Failure:
        """Run `python ARGUMENTS`, which calls `run_as_rank`. Returns the job's exit status, or how it failed."""
        handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
        context: Any = start_processes(
            "rank",
            sys.executable,
            args=dict.fromkeys(range(len(self._ranks)), tuple(arguments)),
            envs={local: self._environment(local, started) for local in range(len(self._ranks))},
            logs_specs=DefaultLogsSpecs(os.devnull),
        )
        self._processes = {
            self._ranks[local]: handler.proc for local, handler in context.subprocess_handlers.items()
        }
        # torchrun's handlers would kill ranks that need over 30 s to save, so ours take their place.
        restore_handlers(handlers)
        handle_stop_signals(self._forward)
        try:
            return self._watch()
        finally:
            for handler in context.subprocess_handlers.values():
                if handler.proc.poll() is None:
                    handler.close(signal.SIGKILL)
            self._wait_for_exits()
            context.close(signal.SIGKILL, timeout=1)
            restore_handlers(handlers)

    def wait_for_hosts(self, hosts: int) -> None:
        """Mark this host as done. If it serves the store, wait a while until all `hosts` have read the outcome."""
        self._store.add(_HOSTS_DONE, 1)
        if 0 in self._ranks:
            poll(lambda: self._store.add(_HOSTS_DONE, 0) >= hosts, _LONG_GRACE_SECONDS)

    def _environment(self, local_rank: int, started: float) -> dict[str, str]:
        threads = os.environ.get("OMP_NUM_THREADS") or max(1, len(cpu_cores()) // len(self._ranks))
        values = {
            "RANK": self._ranks[local_rank],
            "LOCAL_RANK": local_rank,
            "WORLD_SIZE": self._size,
            "LOCAL_WORLD_SIZE": len(self._ranks),
            "MASTER_ADDR": self._address,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "OMP_NUM_THREADS": threads,
            LAUNCHER_PID: os.getpid(),
            STARTED: started,
        }
        return {name: str(value) for name, value in values.items()}

    def _forward(self, received: signal.Signals) -> None:
        self.signalled = True
        for process in self._processes.values():
            process.send_signal(received)

    def _watch(self) -> int | Failure:
        progress, since = 0, time.monotonic()
        while (failure := self._status_store.failure()) is None:
            codes = {rank: process.poll() for rank, process in self._processes.items()}
            if (result := self._status_store.result()) is not None:
                self._wait_for_exits()  # The work is done, so a rank that dies now does not fail the job.
                return result
            if (total := self._status_store.progress()) != progress or not total:
                progress, since = total, time.monotonic()
            found = self._dead_rank(codes)
            if found is None and time.monotonic() - since > self._hang_timeout + _HANG_MARGIN_SECONDS:
                message = f"Ranks 0 to {self._size - 1} have not answered for {self._hang_timeout:g} s."
                found = Failure(EXIT_FAILED, message, crashed=True)
            if found is not None and self._status_store.claim(found):
                report(found)
                self._status_store.confirm_report()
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
            where = f"process {self._processes[rank].pid} on {socket.gethostname()}"
            return Failure(EXIT_FAILED, f"Rank {rank} ({where}) {how}.{hint}", crashed=True)
        return None

    def _wait_for_exits(self, seconds: float = _LONG_GRACE_SECONDS) -> None:
        poll(lambda: all(process.poll() is not None for process in self._processes.values()), seconds)
