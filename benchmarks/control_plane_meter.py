"""What one rank spends between two moments: CPU time, memory, messages, and the traffic of each TCP socket."""

import os
import re
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mpu
from megalm.runtime.launch.status_store import StatusStore
from megalm.runtime.tree import Tree

# Where Linux's `struct tcp_info` has bytes_acked and bytes_received, and data_segs_out.
_BYTES_OFFSET, _SEGMENTS_OFFSET = 120, 156


def _tcp_sockets() -> Iterator[socket.socket]:
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            if os.readlink(link).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(link.name))) as own:
                    if own.family in (socket.AF_INET, socket.AF_INET6):
                        yield own


def _listening_ports() -> set[int]:
    return {
        own.getsockname()[1]
        for own in _tcp_sockets()
        if own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    }


def _connections() -> dict[tuple[int, int], tuple[int, int]]:
    """The segments sent, and the bytes sent and received, by local and remote port."""
    found = {}
    for own in _tcp_sockets():
        with suppress(OSError):  # A listening socket has no peer.
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            (segments,) = struct.unpack_from("I", info, _SEGMENTS_OFFSET)
            size = sum(struct.unpack_from("QQ", info, _BYTES_OFFSET))
            found[own.getsockname()[1], own.getpeername()[1]] = segments, size
    return found


def _memory_kib(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Meter:
    """It wraps functions for good, so it is for a process of its own."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._data_ports: set[int] = set()
        self._tree_peers: set[tuple[int, int]] = set()
        send, receive, make_groups = Tree._send, Tree._receive, mpu.initialize_model_parallel

        def counted_send(tree: Tree, text: bytes, rank: int) -> None:
            self._counts.update(world_messages=1, world_bytes=len(text))
            send(tree, text, rank)

        def counted_receive(tree: Tree, rank: int) -> bytes:
            text = receive(tree, rank)
            self._tree_peers.add((id(tree), rank))
            self._counts.update(world_messages=1, world_bytes=len(text))
            return text

        def make_groups_and_note_ports(*arguments: Any, **options: Any) -> None:
            before = _listening_ports()
            make_groups(*arguments, **options)
            self._data_ports |= _listening_ports() - before  # Each gloo group listens on a port of its own.

        def counted_as_heartbeat(request: Callable[..., Any]) -> Callable[..., Any]:
            def counted(*arguments: Any, **options: Any) -> Any:
                reply = request(*arguments, **options)
                self._counts.update(heartbeats=1)
                return reply

            return counted

        StatusStore.heartbeat = counted_as_heartbeat(StatusStore.heartbeat)
        StatusStore.count_arrivals = counted_as_heartbeat(StatusStore.count_arrivals)
        Tree._send, Tree._receive = counted_send, counted_receive
        mpu.initialize_model_parallel = make_groups_and_note_ports
        self.restart()

    def restart(self) -> None:
        self._counts.clear()
        self._connections = _connections()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of the resident memory.
        self._memory, self._cpu = _memory_kib("VmRSS"), time.process_time()

    def read(self) -> dict[str, Any]:
        cpu, memory = time.process_time() - self._cpu, _memory_kib("VmHWM") - self._memory
        connections = []
        for ports, (segments, size) in _connections().items():
            earlier_segments, earlier_size = self._connections.get(ports, (0, 0))
            connections.append([ports, segments - earlier_segments, size - earlier_size])
        return {
            "cpu_seconds": cpu - _uncharged.pop("seconds", 0.0),
            "memory_bytes": memory * 1024,
            "world_messages": self._counts["world_messages"],
            "world_bytes": self._counts["world_bytes"],
            "heartbeats": self._counts["heartbeats"],
            "tree_peers": len(self._tree_peers),
            "connections": connections,
            "data_ports": sorted(self._data_ports),
        }


_uncharged: dict[str, float] = {}


@contextmanager
def uncharged() -> Iterator[None]:
    """Leave the CPU time of this block out of the next reading."""
    began = time.thread_time()
    yield
    _uncharged["seconds"] = _uncharged.get("seconds", 0.0) + time.thread_time() - began
