"""A thread in every rank that ends it when the job has failed or hangs."""

import faulthandler
import multiprocessing
import os
import socket
import sys
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from megalm.runtime.environment import LAUNCHER_PID
from megalm.runtime.errors import EXIT_FAILED, EXIT_INTERRUPTED
from megalm.runtime.launch import diagnosis
from megalm.runtime.launch.status_store import Failure, StatusStore
from megalm.runtime.locks import release_all
from megalm.runtime.polling import poll
from megalm.runtime.restarts import forbid_restart
from megalm.runtime.world import World

_HEARTBEAT_SECONDS = 0.5
_STORE_PATIENCE_SECONDS = 10.0
_REPORT_SECONDS = 2.0
# How long the ranks may take to connect once all have started. A rank that dies before its first message breaks no
# connection, so its peers would wait for ever.
_JOIN_SECONDS = 300.0
# How long a rank waits for the verdict of the rank that called the roll.
_VERDICT_SECONDS = diagnosis.ROLL_CALL_SECONDS + 3.0


def report(failure: Failure) -> None:
    with suppress(OSError):  # A closed terminal must not keep a rank alive.
        print(f"megalm: {failure.message}", file=sys.stderr, flush=True)


def _report_and_exit(failure: Failure) -> NoReturn:
    report(failure)
    os._exit(failure.status)


def _start_again(variables: dict[str, str]) -> NoReturn:
    """Restart by exec, so that no launcher sees a crash. This frees all memory, including the GPU's."""
    for child in multiprocessing.active_children():
        child.kill()
    with suppress(OSError):
        release_all()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # torch's sockets would stay open.
            os.set_inheritable(descriptor, descriptor <= 2)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **variables})


class Watchdog:
    """Polls the status store in a thread. After `world` is set, it detects no hang until it has a hang timeout."""

    def __init__(self, status_store: StatusStore, rank: int, size: int, hosts_store: bool) -> None:
        self.world: World | None = None
        self._timeout: float | None = None
        self._dump_parent = Path()
        self._status_store = status_store
        self._rank, self._size = rank, size
        self._hosts_store = hosts_store
        self._answered = False
        self._done = threading.Event()
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def set_hang_timeout(self, seconds: float, run_dir: str | None = None) -> None:
        """A hang's dumps go to a new folder in `run_dir`, or else in the working folder."""
        self._dump_parent = Path(run_dir or ".").expanduser()
        self._timeout = seconds

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def end(self, failure: Failure) -> NoReturn:
        """Post the failure, print it, and exit at once. It destroys no process group, since that could block."""
        self._ending.acquire()  # Never released, so that a second thread cannot exit before the message is out.
        # The store itself blocks if its host is suspended or cut off.
        last_resort = threading.Timer(_STORE_PATIENCE_SECONDS, _report_and_exit, [failure])
        last_resort.start()
        failure = self._agree_on(failure)
        last_resort.cancel()
        # torchrun itself interrupts the ranks when a host joins or leaves, so an interruption is not final.
        if not (failure.crashed or failure.again or failure.status == EXIT_INTERRUPTED):
            forbid_restart(failure.status, failure.message)
        # Give the other ranks time to read the cause, and keep this one from rejoining a store that is about to go.
        if self._hosts_store or failure.again:
            time.sleep(3 * _HEARTBEAT_SECONDS)
        if failure.again:
            _start_again(failure.again)
        os._exit(failure.status)

    def _agree_on(self, own: Failure) -> Failure:
        """Return the job's first failure, after some process has printed it."""
        try:
            if self._status_store.claim(own):
                report(own)
                with suppress(dist.DistError):
                    self._status_store.confirm_report()
                return own
            # torchrun, mpirun and srun kill all ranks when the first exits, the one with the message included.
            self._status_store.wait_for_report(_REPORT_SECONDS)
            return self._status_store.failure() or own
        except dist.DistError:
            # megalm's launcher names a lost first host once. Each rank's own crash is only a symptom of that.
            if not (own.crashed and LAUNCHER_PID in os.environ):
                report(own)
            return own

    def _watch(self) -> None:
        ticks, progress, since = -1, -1, time.monotonic()
        try:
            self._status_store.post_location(self._rank, f"process {os.getpid()} on {socket.gethostname()}")
            arrivals, last_arrival = self._status_store.count_arrivals(add=1), since
            while True:
                world, now = self.world, time.monotonic()
                made_progress = world is None or world.in_long_work or world.ticks != ticks
                ticks = world.ticks if world else ticks
                total, alarm = self._status_store.heartbeat(made_progress)
                if alarm:
                    if (failure := self._status_store.failure()) is not None:
                        self._end_for(failure)
                    self._answer_roll_call()
                if world is None and arrivals < self._size:
                    arrivals, last_arrival = self._status_store.count_arrivals(), now
                elif world is None and now - last_arrival > _JOIN_SECONDS:
                    self._end_for(self.explain_hang(f"did not connect within {_JOIN_SECONDS:g} s"))
                if total != progress:
                    progress, since = total, now
                elif self._timeout is not None and now - since > self._timeout:
                    self._end_for(self.explain_hang())
                if self._done.wait(_HEARTBEAT_SECONDS):
                    return
        except dist.DistError:
            if not self._done.is_set():
                message = f"Rank {self._rank} lost the job's first host or its launcher, and ends."
                self.end(Failure(EXIT_FAILED, message, crashed=True))

    def _end_for(self, failure: Failure) -> NoReturn:
        if self._rank in failure.ranks[:1]:
            faulthandler.dump_traceback(sys.__stderr__ or 2)  # Show where this rank is stuck.
        self.end(failure)

    def _answer_roll_call(self) -> None:
        if self._answered or (roll_call := self._status_store.roll_call()) is None:
            return
        self._answered = True
        diagnosis.answer_roll_call(self._status_store, self._rank)
        if roll_call["dump_folder"]:  # In a thread of its own, since the disk or the GPU may be what hangs.
            threading.Thread(target=self._dump, args=[Path(roll_call["dump_folder"])], daemon=True).start()

    def _dump(self, folder: Path) -> None:
        with suppress(OSError, dist.DistError):  # The message says how many ranks wrote theirs.
            diagnosis.dump_for_roll_call(self._status_store, self._rank, folder)

    def explain_broken_connection(self) -> Failure | None:
        """Return a failure that another rank posts meanwhile, or one that names the ranks that do not answer."""
        is_caller = self._status_store.call_roll(dump_folder=None)
        self._answer_roll_call()
        if not is_caller:
            return self._wait_for_verdict()
        states = diagnosis.collect_answers(self._status_store)
        return self._status_store.failure() or self._blame_silent_ranks(states)

    def explain_hang(self, symptom: str | None = None) -> Failure:
        symptom = symptom or f"made no progress for {self._timeout:g} s (run.hang_timeout)"
        name = f"hang-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        folder = self._dump_parent.absolute() / name
        is_caller = self._status_store.call_roll(dump_folder=str(folder))
        self._answer_roll_call()
        if not is_caller:
            return self._wait_for_verdict() or Failure(EXIT_FAILED, f"The job {symptom}.", crashed=True)
        states = diagnosis.collect_answers(self._status_store)
        if (posted := self._status_store.failure()) is not None:
            return posted
        failure = self._blame_silent_ranks(states)
        if failure is None:
            failure = diagnosis.blame(self._status_store, diagnosis.stuck_ranks(states), symptom)
        if written := diagnosis.wait_for_dumps(self._status_store, len(states)):
            dumps = f"The stacks and flight recorder dumps of {written} rank(s) are in {folder}."
        else:
            dumps = f"No flight recorder dump could be written to {folder}."
        return replace(failure, message=f"{failure.message} {dumps}")

    def _blame_silent_ranks(self, states: dict[int, diagnosis.RankState]) -> Failure | None:
        silent = [rank for rank in range(self._size) if rank not in states]
        if not silent:
            return None
        return diagnosis.blame(self._status_store, silent, "stopped answering: dead, suspended or cut off")

    def _wait_for_verdict(self) -> Failure | None:
        return poll(self._status_store.failure, _VERDICT_SECONDS, _HEARTBEAT_SECONDS)
