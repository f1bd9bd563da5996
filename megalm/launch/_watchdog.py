"""A thread in every rank that ends it when the job has failed or hangs, and finds the rank to blame."""

import faulthandler
import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

import torch.distributed as dist

import mpu
from megalm.errors import EXIT_FAILED
from megalm.launch._board import Board, Failure
from megalm.world import World

_BEAT_SECONDS = 0.5
_SILENT_SECONDS = 3.0


def report(failure: Failure) -> None:
    with suppress(OSError):  # A closed terminal must not keep a rank alive.
        print(f"megalm: {failure.message}", file=sys.stderr, flush=True)


def _start_again(variables: dict[str, str]) -> NoReturn:
    """In this same process, so that no launcher takes it for a crash. It frees all memory, a GPU's too."""
    for child in multiprocessing.active_children():
        child.kill()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # torch's sockets would stay open.
            os.set_inheritable(descriptor, descriptor <= 2)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **variables})


class Watchdog:
    """`timeout` and `world` are set once they are known. Until then nothing counts as a hang."""

    def __init__(self, board: Board, rank: int, size: int, hosts_store: bool) -> None:
        self.timeout: float | None = None
        self.world: World | None = None
        self._board = board
        self._rank, self._size = rank, size
        self._hosts_store = hosts_store
        self._beats = 0
        self._done = threading.Event()
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def end(self, failure: Failure) -> NoReturn:
        """Exit at once. An orderly exit could block on a collective whose other side is gone."""
        self._ending.acquire()  # For good: a second thread must not exit under the first one's message.
        try:
            if self._board.claim(failure):
                report(failure)
            failure = self._board.failure() or failure
        except dist.DistError:
            report(failure)
        # For the others to read the cause, and for none to come back to a store that is about to go.
        if self._hosts_store or failure.again:
            time.sleep(3 * _BEAT_SECONDS)
        if failure.again:
            _start_again(failure.again)
        os._exit(failure.status)

    def _watch(self) -> None:
        ticks, progress, since = -1, -1, time.monotonic()
        try:
            while True:
                self._beat()
                if (failure := self._board.failure()) is not None:
                    self._end_for(failure)
                world, now = self.world, time.monotonic()
                total = self._board.progress(world is None or world.unhurried or world.ticks != ticks)
                ticks = world.ticks if world else ticks
                if total != progress:
                    progress, since = total, now
                elif self.timeout is not None and now - since > self.timeout:
                    self._end_for(self._explain_hang())
                if self._done.wait(_BEAT_SECONDS):
                    return
        except dist.DistError:
            if not self._done.is_set():
                message = f"Rank {self._rank} lost the job's first host or its launcher, and ends."
                self.end(Failure(EXIT_FAILED, message, crashed=True))

    def _end_for(self, failure: Failure) -> NoReturn:
        if self._rank in failure.ranks[:1]:
            faulthandler.dump_traceback(sys.__stderr__ or 2)  # Where it is stuck.
        self.end(failure)

    def _beat(self) -> None:
        self._beats += 1
        where = f"process {os.getpid()} on {socket.gethostname()}"
        stage, collectives = self._progress()
        self._board.beat(
            self._rank, {"beats": self._beats, "stage": stage, "collectives": collectives, "where": where}
        )

    def _progress(self) -> tuple[int, int]:
        """This rank's place in the pipeline, and how many collectives it has entered.

        All ranks at one place make the same calls, so one that is stuck lags behind them.
        """
        groups: list[Any] = [dist.group.WORLD, self.world and self.world.group]
        # The groups come and go, and the count is private to torch.
        with suppress(RuntimeError, AttributeError):
            groups += [mpu.get_model_parallel_group(), mpu.get_data_parallel_group()]
            groups += [mpu.get_shard_group(), mpu.get_replica_group()]
            groups += [mpu.get_context_parallel_group(), mpu.get_expert_parallel_group()]
            return mpu.get_pipeline_parallel_rank(), sum(
                group._get_sequence_number_for_group() for group in groups if group
            )
        return 0, 0

    def silent_ranks(self) -> Failure | None:
        """Listen for a few seconds. Returns a failure that was posted meanwhile, or one that names the silent."""
        before = [self._board.pulse(rank) for rank in range(self._size)]
        deadline = time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            self._beat()
            if (failure := self._board.failure()) is not None:
                return failure
        silent = [rank for rank in range(self._size) if self._board.pulse(rank) == before[rank]]
        return self._blame(silent, "stopped answering: dead, suspended or cut off") if silent else None

    def _explain_hang(self) -> Failure:
        if (failure := self.silent_ranks()) is not None:
            return failure
        pulses = [self._board.pulse(rank) or {} for rank in range(self._size)]
        entered = [(pulse.get("stage", 0), pulse.get("collectives", 0)) for pulse in pulses]
        most = dict(sorted(entered))
        lags = [most[stage] - count for stage, count in entered]
        lagging = [rank for rank, lag in enumerate(lags) if lag == max(lags)]
        return self._blame(lagging, f"made no progress for {self.timeout:g} s (run.hang_timeout)")

    def _blame(self, ranks: list[int], what: str) -> Failure:
        names = [
            f"{rank} ({(self._board.pulse(rank) or {}).get('where', 'never seen')})" for rank in ranks[:8]
        ]
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return Failure(
            EXIT_FAILED, f"Rank {', '.join(names)}{more} {what}.", crashed=True, ranks=tuple(ranks)
        )
