"""Connecting to the job's rendezvous store, and choosing the network interface."""

import os
import socket
import uuid
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from megalm.runtime.environment import LOOPBACK, RankEnvironment, is_under_torchrun
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.polling import poll
from megalm.runtime.world import stay_on_loopback

_JOIN_TIMEOUT = timedelta(minutes=30)
LOOPBACK_NAMES = (LOOPBACK, "localhost")
# The prefix of the job's keys in a store that serves a single attempt.
ONLY_ATTEMPT = "attempt0"
_TICKETS, _OFFER = "megalm/tickets", "megalm/offer"


def open_store(address: str, port: int, *, host: bool, timeout: timedelta = _JOIN_TIMEOUT) -> dist.TCPStore:
    """Connect to the job's TCPStore, or serve it if `host`. A host that is given port 0 picks a free port."""
    try:
        if host and address in LOOPBACK_NAMES:  # torch itself would listen on every interface.
            listener = socket.create_server((LOOPBACK, port), backlog=1024)
            port = listener.getsockname()[1]
            return dist.TCPStore(
                LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        socket.getaddrinfo(address, port)  # Fail fast: torch would retry an unknown name until the timeout.
        return dist.TCPStore(address, port, is_master=host, timeout=timeout, wait_for_workers=False)
    except (OSError, dist.DistError) as error:
        raise UserError(
            f"{socket.gethostname()} cannot use the master address {address}, port {port}: "
            f"{str(error).splitlines()[0]}"
        ) from None


def connect(env: RankEnvironment) -> tuple[dist.Store, bool]:
    """Return the store for this attempt at the job, and whether this rank serves it."""
    hosts_store = env.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = open_store(env.address, env.port, host=hosts_store)
    if env.address in (*LOOPBACK_NAMES, "::1"):
        stay_on_loopback()
    elif interface := _interface_towards(env.address):
        # gloo would advertise the address of the host's name, which is often a loopback address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    attempt = _agree_on_attempt(store, env) if is_under_torchrun() else ONLY_ATTEMPT
    return dist.PrefixStore(attempt, store), hosts_store


def _agree_on_attempt(store: dist.Store, env: RankEnvironment) -> str:
    """Return a new prefix for the job's keys, since torchrun keeps its store across restarts.

    torchrun's restart count will not do, because each host counts only the failures of its own ranks. So each rank
    draws a ticket, and rank 0 keeps offering a random prefix along with the number of tickets drawn. An offer that
    counts a rank's own ticket cannot be left over from an earlier attempt.
    """
    own_ticket, proposal = store.add(_TICKETS, 1), uuid.uuid4().hex

    def offer() -> str | None:
        store.set(_OFFER, f"{proposal} {store.add(_TICKETS, 0)}")
        return proposal if store.add(f"{proposal}/accepted", 0) >= env.size - 1 else None

    def accept() -> str | None:
        prefix, tickets = store.get(_OFFER).decode().split()
        if int(tickets) < own_ticket:
            return None
        store.add(f"{prefix}/accepted", 1)
        return prefix

    if attempt := poll(accept if env.rank else offer, _JOIN_TIMEOUT.total_seconds(), interval=0.1):
        return attempt
    raise RunFailed(
        f"Some of the job's {env.size} ranks did not start within {_JOIN_TIMEOUT.seconds // 60} minutes."
    )


def _interface_towards(address: str) -> str | None:
    """Return the name of the interface that routes to `address`, or None if it is loopback or unknown."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # Connecting a UDP socket only picks a route, and sends nothing.
        source = probe.getsockname()[0]
        names = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
        return None if source.startswith("127.") else names.get(source)
    return None
