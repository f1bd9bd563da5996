"""All the ranks of a job, and collectives on JSON data and errors between them."""

import json
import os
import resource
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megalm.runtime.errors import EXIT_FAILED, EXIT_MISTAKE, RunFailed, UserError, exit_status
from megalm.runtime.files import raise_open_file_limit

_T = TypeVar("_T")

# The timeout of process groups. A rank may wait any time for another's data or disk: the watchdog detects hangs.
PATIENCE = timedelta(days=20)

# A job has up to three gloo groups of all its ranks: the default group, the data-parallel group, and that of the
# thread that saves checkpoints. Each keeps a socket open to every peer.
_SOCKETS_PER_PEER = 3
_OTHER_OPEN_FILES = 200

# The default group that `join_ranks` made, until the first World adopts it.
_unclaimed_default: list[dist.ProcessGroup | None] = []


def join_ranks(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    _check_open_file_limit(size)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    _unclaimed_default[:] = [dist.group.WORLD] if size > 1 else []


def _check_open_file_limit(ranks: int) -> None:
    raise_open_file_limit()
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _SOCKETS_PER_PEER * ranks + _OTHER_OPEN_FILES
    if ranks > 1 and limit != resource.RLIM_INFINITY and limit < needed:
        raise UserError(
            f"Each of {ranks} ranks needs about {needed} open files, and {socket.gethostname()} allows {limit}. "
            "Raise the hard limit, which `ulimit -Hn` shows."
        )


def device_for_sizes(group: dist.ProcessGroup | None, device: torch.device) -> torch.device:
    """Return the device on which to exchange sizes: the CPU if the group supports it, which avoids a GPU sync."""
    return torch.device("cpu") if device.type != "cuda" or "cpu" in dist.get_backend_config(group) else device


def stay_on_loopback() -> None:
    """Keep gloo and NCCL on the loopback interface, for a job on one host. They would listen on a public address."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")


class World:
    """The ranks of a job: all of torch.distributed's, or only this process if `alone`.

    All ranks must make the same calls in the same order. The calls use gloo. No two Worlds share a process group,
    so a second World may be used from a second thread.
    """

    def __init__(self, device: torch.device | str = "cpu", *, alone: bool = False) -> None:
        self.device = torch.device(device)
        alone = alone or not dist.is_initialized()
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.group = _host_group() if self.size > 1 else None
        self.ticks = 0
        self._long_work: set[object] = set()

    @property
    def in_long_work(self) -> bool:
        return bool(self._long_work)

    def tick(self) -> None:
        """Tell the watchdog that this rank has made progress."""
        self.ticks += 1

    @contextmanager
    def taking_its_time(self) -> Iterator[None]:
        """Suspend hang detection for a block of work that may take any time."""
        self._long_work.add(work := object())  # A set, because blocks may nest or run in several threads.
        try:
            yield
        finally:
            self._long_work.remove(work)
            self.tick()

    def gather(self, value: Any) -> list[Any]:
        """All-gather JSON data, and return a list indexed by rank."""
        if self.size == 1:
            return [value]
        own = self._encode(value)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(texts, own, group=self.group)
        return [_decode(text) for text in texts]

    def gather_on_first(self, value: Any) -> list[Any]:
        """Gather JSON data on rank 0. The other ranks get an empty list."""
        if self.size == 1:
            return [value]
        own = self._encode(value)
        texts = [torch.empty_like(own) for _ in range(self.size)] if self.rank == 0 else None
        dist.gather(own, texts, dst=0, group=self.group)
        return [_decode(text) for text in texts or []]

    def _broadcast(self, value: Any, source: int) -> Any:
        if self.size == 1:
            return value
        text = self._encode(value if self.rank == source else None)
        dist.broadcast(text, src=source, group=self.group)
        return _decode(text)

    def _encode(self, value: Any) -> torch.Tensor:
        """Encode `value` as JSON bytes, padded with spaces to the longest on any rank."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        longest = self._reduce(len(text), dist.ReduceOp.MAX)
        return torch.nn.functional.pad(text, (0, longest - len(text)), value=ord(" "))

    def _reduce(self, number: int, operation: dist.ReduceOp.RedOpType) -> int:
        if self.size == 1:
            return number
        result = torch.tensor(number, device="cpu")
        dist.all_reduce(result, operation, group=self.group)
        return int(result)

    def each(self, action: Callable[[], _T]) -> _T:
        """Run `action` on every rank. If it raises an expected error on any rank, raise that error on all."""
        failure: Exception | None = None
        try:
            result = action()
        except Exception as error:
            if exit_status(error) not in (EXIT_FAILED, EXIT_MISTAKE):
                raise
            failure = error
        first_failed = self._reduce(self.size if failure is None else self.rank, dist.ReduceOp.MIN)
        if first_failed == self.size:
            return result
        status, message = self._broadcast(failure and [exit_status(failure), str(failure)], first_failed)
        if failure is not None and first_failed == self.rank:
            raise failure
        raise UserError(message) if status == EXIT_MISTAKE else RunFailed(message)

    def first(self, action: Callable[[], _T]) -> _T:
        """Run `action` on rank 0 alone. All ranks get its result, which must be JSON data, or its error."""
        return self._broadcast(self.each(lambda: action() if self.rank == 0 else None), 0)

    def close(self) -> None:
        """Destroy the process group that this World created. The default group is left alone."""
        if self.group is not None and dist.is_initialized() and self.group is not dist.group.WORLD:
            dist.destroy_process_group(self.group)
        self.group = None


def _host_group() -> dist.ProcessGroup | None:
    """Reuse megalm's default group, which saves a socket per peer. A script's own may lack gloo or time out."""
    if _unclaimed_default and _unclaimed_default.pop() is dist.group.WORLD:
        return dist.group.WORLD
    raise_open_file_limit()
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def _decode(text: torch.Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
