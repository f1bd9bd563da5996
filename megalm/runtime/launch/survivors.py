"""Going on with the hosts that are left, under megalm's own launcher. torchrun.py does the same under torchrun."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from megalm.runtime.errors import EXIT_FAILED
from megalm.runtime.launch.hostfile import Host
from megalm.runtime.launch.ssh import Cluster, RemoteRanks
from megalm.runtime.launch.status_store import Failure
from megalm.runtime.launch.watchdog import report

_log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 300

# Given the number of ranks at hand and the number on a host, it returns how many the job can use, which may be 0.
UsableRanks = Callable[[int, int], int]


@dataclass(frozen=True)
class Elasticity:
    """The numbers of ranks with which a job may go on after it has lost a host."""

    usable_ranks: UsableRanks
    min_ranks: int = 1


class Survivors:
    """A job on the hosts of `cluster` that still answer. Without `elasticity`, it needs them all."""

    def __init__(self, cluster: Cluster, hang_timeout: float, elasticity: Elasticity | None) -> None:
        self.signalled = False
        self._whole = self._in_use = cluster
        self._alive = list(cluster.hosts)  # It includes the hosts that the layout has no use for.
        self._hang_timeout = hang_timeout
        self._elasticity = elasticity
        self._has_run = False

    def after_pause(self, restarts: int) -> Self:
        """Give a host that has crashed some time to come back. The pause grows with the number of `restarts`."""
        time.sleep(min(_LONGEST_PAUSE_SECONDS, 5 * restarts**2))
        return self

    def run(self, arguments: Sequence[str], started: float) -> int | Failure:
        """Run the job until it ends, fails with all its hosts alive, or has too few of them left."""
        while True:
            attempt = RemoteRanks(self._in_use, self._hang_timeout, is_restart=self._has_run)
            outcome = attempt.run(arguments, started)
            self.signalled, self._has_run = attempt.signalled, True
            if not attempt.lost:
                return outcome
            causes = " ".join(f"Lost {host}: {cause}." for host, cause in attempt.lost.items())
            if self._elasticity is None or self.signalled:
                return self._give_up(causes)
            lost_names = {host.name for host in attempt.lost}
            self._alive = [host for host in self._alive if host.name not in lost_names]
            left = sum(len(host.ranks) for host in self._alive)
            ranks = self._elasticity.usable_ranks(left, len(self._alive[0].ranks)) if left else 0
            if ranks < self._elasticity.min_ranks:
                return self._give_up(f"{causes} {_too_few(left, ranks, self._elasticity.min_ranks)}")
            self._in_use = self._first_ranks(ranks)
            _log.warning("%s %s", causes, describe_use(ranks, left))

    def _give_up(self, message: str) -> Failure:
        # A restart, if the user allows one, tries every host again.
        self._in_use, self._alive = self._whole, list(self._whole.hosts)
        failure = Failure(EXIT_FAILED, message, crashed=True)
        report(failure)
        return failure

    def _first_ranks(self, ranks: int) -> Cluster:
        """Return the cluster of the first `ranks` slots of the living hosts."""
        hosts: list[Host] = []
        start = 0
        for host in self._alive:
            if start < ranks:
                hosts.append(replace(host, ranks=range(start, min(ranks, start + len(host.ranks)))))
            start += len(host.ranks)
        has_same_first_host = hosts[0].name == self._whole.hosts[0].name
        address = self._whole.address if has_same_first_host else hosts[0].name
        return replace(self._whole, hosts=hosts, address=address)


def describe_use(ranks: int, available: int) -> str:
    if ranks == available:
        return f"Going on with the {ranks} rank(s) that are left."
    return f"Going on with {ranks} of {available} ranks, which is the most that the layout fits."


def _too_few(left: int, usable: int, min_ranks: int) -> str:
    if not left:
        problem = "No host is left"
    elif not usable:
        problem = f"The {left} rank(s) that are left are too few for the config's parallel layout"
    else:
        problem = f"The job could go on with {usable} rank(s), but --min-ranks is {min_ranks}"
    return f"{problem}. The run's checkpoints are intact."
