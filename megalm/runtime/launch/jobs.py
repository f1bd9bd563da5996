"""Launching a job on this host or on several, and restarting it after a crash."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from megalm.runtime.errors import RunFailed
from megalm.runtime.launch.host import HostRanks
from megalm.runtime.launch.ssh import Cluster
from megalm.runtime.launch.status_store import Failure
from megalm.runtime.launch.survivors import Elasticity, Survivors

_log = logging.getLogger(__name__)

_WAIT_FOR_FIRST_HOST = timedelta(hours=24)  # It prepares the data first.


def launch_local(
    arguments: Sequence[str],
    ranks: int,
    *,
    hang_timeout: float,
    max_restarts: int = 0,
    started: float | None = None,
    port: int = 0,
) -> int:
    """Run `python ARGUMENTS` as `ranks` ranks that call `run_as_rank`, and return the job's exit status.

    After a crash or a hang they are started again, up to `max_restarts` times.
    """
    return _launch(
        lambda _: HostRanks(range(ranks), ranks, hang_timeout, port=port), arguments, max_restarts, started
    )


def launch_cluster(
    arguments: Sequence[str],
    cluster: Cluster,
    *,
    hang_timeout: float,
    max_restarts: int = 0,
    started: float | None = None,
    elasticity: Elasticity | None = None,
) -> int:
    """Like `launch_local`, on the hosts of `cluster` over ssh.

    With `elasticity`, a job that loses a host goes on with the others, which does not count as a restart.
    """
    return _launch(Survivors(cluster, hang_timeout, elasticity).after_pause, arguments, max_restarts, started)


def launch_node(
    arguments: Sequence[str],
    ranks: range,
    size: int,
    address: str,
    port: int,
    *,
    hang_timeout: float,
    started: float,
) -> int:
    """Like `launch_local`, for one of several equal hosts that the user starts separately, in any order."""
    host = HostRanks(ranks, size, hang_timeout, address, port, _WAIT_FOR_FIRST_HOST)
    try:
        outcome = host.run(arguments, started)
    except dist.DistError:
        raise RunFailed(f"Lost the job's first host, {address}.") from None
    with suppress(dist.DistError):
        host.wait_for_hosts(size // len(ranks))
    return outcome.status if isinstance(outcome, Failure) else outcome


def _launch(
    new_attempt: Callable[[int], HostRanks | Survivors],
    arguments: Sequence[str],
    max_restarts: int,
    started: float | None,
) -> int:
    started = started or time.time()
    restarts = 0
    while True:
        attempt = new_attempt(restarts)
        outcome = attempt.run(arguments, started)
        if not isinstance(outcome, Failure):
            return outcome
        if not outcome.crashed or attempt.signalled or restarts == max_restarts:
            return outcome.status
        restarts += 1
        _log.warning("Restarting from the last checkpoint (restart %d of %d).", restarts, max_restarts)
