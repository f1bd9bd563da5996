"""Where the ranks of a job meet."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from megalm.runtime.environment import LOOPBACK, RankEnvironment
from megalm.runtime.errors import UserError
from megalm.runtime.world import stay_on_loopback

_JOIN_TIMEOUT = timedelta(minutes=30)
LOOPBACK_NAMES = (LOOPBACK, "localhost")
_SIOCGIFADDR = 0x8915


def open_store(address: str, port: int, *, host: bool, timeout: timedelta = _JOIN_TIMEOUT) -> dist.TCPStore:
    """The job's store, which this process may `host`. Port 0 then stands for a free one."""
    try:
        if host and address in LOOPBACK_NAMES:  # torch's own listener takes every interface.
            listener = socket.create_server((LOOPBACK, port), backlog=1024)
            port = listener.getsockname()[1]
            return dist.TCPStore(
                LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        socket.getaddrinfo(address, port)  # torch would try an unknown name until its time is up.
        return dist.TCPStore(address, port, is_master=host, timeout=timeout, wait_for_workers=False)
    except (OSError, dist.DistError) as error:
        raise UserError(
            f"{socket.gethostname()} cannot use the master address {address}, port {port}: "
            f"{str(error).splitlines()[0]}"
        ) from None


def connect(place: RankEnvironment) -> tuple[dist.Store, bool]:
    """The store of this attempt at the job, and whether this rank hosts it."""
    hosts_store = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = open_store(place.address, place.port, host=hosts_store)
    if place.address in (*LOOPBACK_NAMES, "::1"):
        stay_on_loopback()
    elif interface := _interface_towards(place.address):
        # gloo would offer the address of the host's name, which on many hosts is a loopback one.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # torchrun keeps its store over a restart, and the dead attempt's addresses with it.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), hosts_store


def _interface_towards(address: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # It only picks a route, and sends nothing.
        own = probe.getsockname()[0]
        if not own.startswith("127."):
            for _, name in socket.if_nameindex():
                with suppress(OSError):  # One without an address.
                    answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                    if socket.inet_ntoa(answer[20:24]) == own:
                        return name
    return None
