"""Connecting to the job's rendezvous store, and choosing the network interface."""

import os
import socket
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from megalm.runtime.environment import LOOPBACK, RankEnvironment
from megalm.runtime.errors import UserError
from megalm.runtime.world import stay_on_loopback

_JOIN_TIMEOUT = timedelta(minutes=30)
LOOPBACK_NAMES = (LOOPBACK, "localhost")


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
    # torchrun keeps its store across restarts, so the prefix hides the failed attempt's keys.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), hosts_store


def _interface_towards(address: str) -> str | None:
    """Return the name of the interface that routes to `address`, or None if it is loopback or unknown."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # Connecting a UDP socket only picks a route, and sends nothing.
        source = probe.getsockname()[0]
        names = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
        return None if source.startswith("127.") else names.get(source)
    return None
