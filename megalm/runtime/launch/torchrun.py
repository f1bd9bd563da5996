"""A rank's part in torchrun's elastic mode, in which the job starts again on the hosts that are left.

torchrun restarts the ranks only after one of them has exited, and gives the job every rank that it has. So the ranks
themselves notice a host that has gone silent, and those that the layout has no use for wait without joining.
"""

import json
import logging
import os
import re
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import psutil
import torch.distributed as dist

from megalm.runtime.environment import TAKES_OVER, RankEnvironment, host_timeout, is_under_torchrun
from megalm.runtime.errors import EXIT_FAILED, exit_status
from megalm.runtime.launch.status_store import Failure, StatusStore
from megalm.runtime.launch.survivors import UsableRanks, describe_use
from megalm.runtime.launch.watchdog import Watchdog, report
from megalm.runtime.polling import poll
from megalm.runtime.signals import ignore_stop_signals

_log = logging.getLogger(__name__)

_RANKS_IN_USE, _SPARES_DONE = "megalm/ranks_in_use", "megalm/spares_done"
_BEAT_SECONDS = 0.5
_RANGE_OF_NODES = re.compile(r"(?:^| )--nnodes[= ]\d+:\d+")


def is_elastic() -> bool:
    """Return whether torchrun was given `--nnodes MIN:MAX`. It has no variable that tells its ranks so."""
    if ":" in os.environ.get("PET_NNODES", ""):  # torchrun's own variable for that option.
        return True
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if _RANGE_OF_NODES.search(" ".join(ancestor.cmdline())):
                return True
    return False


class ElasticRank:
    """It does nothing unless torchrun runs in its elastic mode, and the command gives `usable_ranks`."""

    def __init__(
        self, store: dist.Store, status_store: StatusStore, usable_ranks: UsableRanks | None
    ) -> None:
        self._store, self._status_store = store, status_store
        self._usable_ranks = usable_ranks
        self._heartbeat: _Heartbeat | None = None
        self._spares_to_wait_for = 0

    def take_place(self, env: RankEnvironment) -> RankEnvironment:
        """Return this rank's place among those in use. A spare rank waits here, and exits when the job does."""
        if self._usable_ranks is None or not is_under_torchrun():
            return env
        per_host = int(os.environ["LOCAL_WORLD_SIZE"])
        if env.rank == 0:
            ranks = _choose_ranks(self._usable_ranks, env.size, per_host) if is_elastic() else None
            self._store.set(_RANKS_IN_USE, json.dumps(ranks))
        if (ranks := json.loads(self._store.get(_RANKS_IN_USE))) is None:
            return env
        os.environ[TAKES_OVER] = "1"
        if env.size > per_host:
            self._heartbeat = _Heartbeat(self._store, env, per_host, ranks)
            if env.rank == 0:
                _warn_of_limits()
        if env.rank >= ranks:
            self._stand_by(env)
        self._spares_to_wait_for = env.size - ranks if env.rank == 0 else 0
        return replace(env, size=ranks)

    def leave(self) -> None:
        """Call it once the job's result is posted. Rank 0 may serve the store, from which the spares read that."""
        if self._heartbeat is not None:
            self._heartbeat.stop()
        if spares := self._spares_to_wait_for:
            poll(lambda: self._store.add(_SPARES_DONE, 0) >= spares, host_timeout())

    def _stand_by(self, env: RankEnvironment) -> NoReturn:
        """Wait for the job's end. If this rank exited now, its host would be missing from the next rendezvous."""
        ignore_stop_signals()  # The ranks in use get them too, and save first.
        try:
            while (failure := self._status_store.failure()) is None:
                if (status := self._status_store.result()) is not None:
                    self._store.add(_SPARES_DONE, 1)
                    os._exit(status)
                time.sleep(_BEAT_SECONDS)
        except dist.DistError:
            os._exit(EXIT_FAILED)
        Watchdog(self._status_store, env.rank, env.size, hosts_store=False).end(failure)


def _warn_of_limits() -> None:
    """Name the settings with which torchrun would not go on, while the user can still change them."""
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0":
        _log.warning("This job will end if it loses a host. To go on instead, give torchrun --max-restarts.")
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _log.warning(
            "This job cannot go on without %s, or take in another host, since torchrun keeps its store across "
            "restarts. To allow both, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 for torchrun on every host.",
            socket.gethostname(),
        )


def _choose_ranks(usable_ranks: UsableRanks, available: int, per_host: int) -> int:
    """If no number fits, all ranks join the job, which then reports the cause once."""
    try:
        ranks = usable_ranks(available, per_host) or available
    except Exception as error:
        if exit_status(error) is None:
            raise
        return available
    if ranks < available:
        _log.warning(describe_use(ranks, available))
    return ranks


class _Heartbeat:
    """Ends the job when a host goes silent. A host that has lost its power or its link closes no connection.

    The hosts in use form a ring, in which each watches a counter that the ranks of the next one raise. A rank that is
    cut off from the store exits by itself, and so frees the run folder for the hosts that go on.
    """

    def __init__(self, store: dist.Store, env: RankEnvironment, per_host: int, ranks: int) -> None:
        self._store = store.clone()  # type: ignore[attr-defined]
        self._env = env
        # A host goes by the number of its first rank.
        self._own_host = env.rank - env.local_rank
        self._next_host = self._own_host + per_host if self._own_host + per_host < ranks else 0
        # Silence is counted in beats and not by the clock, so that a pause of this process accuses nobody.
        self._timeout = host_timeout()
        self._most_missed = self._timeout / _BEAT_SECONDS
        self._beats_without_store = 0
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=watch, daemon=True)
            for watch in (self._watch_next_host, self._watch_store)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(self._timeout)

    def _watch_next_host(self) -> None:
        last_count, missed = 0, 0
        try:
            while not self._done.wait(_BEAT_SECONDS):
                self._store.add(f"megalm/beats/{self._own_host}", 1)
                count = self._store.add(f"megalm/beats/{self._next_host}", 0)
                last_count, missed = count, missed + 1 if count == last_count else 0
                self._beats_without_store = 0
                if missed > self._most_missed:
                    self._post_loss()
        except dist.DistError:  # The watchdog reports a store that has closed.
            self._done.set()

    def _post_loss(self) -> None:
        status_store = StatusStore(self._store)
        where = status_store.location(self._next_host) or "never seen"
        message = f"Lost the host of rank {self._next_host} ({where}): it was silent for {self._timeout:g} s."
        failure = Failure(EXIT_FAILED, message, crashed=True)
        if status_store.result() is None and status_store.claim(failure):
            report(failure)
            status_store.confirm_report()

    def _watch_store(self) -> None:
        while not self._done.wait(_BEAT_SECONDS):
            self._beats_without_store += 1
            if self._beats_without_store > self._most_missed:
                if self._env.local_rank == 0:
                    silent = f"the job's first host, {self._env.address}, for {self._timeout:g} s"
                    report(Failure(EXIT_FAILED, f"{socket.gethostname()} has not heard from {silent}."))
                os._exit(EXIT_FAILED)
