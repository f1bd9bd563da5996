"""All the ranks of a job, and collectives on JSON data and errors between them."""

import json
import operator
import os
import resource
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from megalm.runtime.errors import EXIT_FAILED, EXIT_MISTAKE, RunFailed, UserError, exit_status
from megalm.runtime.files import raise_open_file_limit
from megalm.runtime.tree import Tree

_T = TypeVar("_T")
_Number = TypeVar("_Number", int, float)
_Item = TypeVar("_Item", int, str)

# The timeout of process groups. A rank may wait any time for another's data or disk: the watchdog detects hangs.
PATIENCE = timedelta(days=20)

# By default, a new gloo group connects every pair of its ranks. With this variable set to 1, it connects a pair at
# its first message, as NCCL does.
_LAZY_CONNECTIONS = "TORCH_GLOO_LAZY_INIT"

# Without lazy connections, or where gloo carries all-to-alls, up to three groups hold a socket to each peer.
_MESH_SOCKETS_PER_RANK = 3
_STORE_SOCKETS_PER_RANK = 2  # On the host of rank 0.
_OTHER_OPEN_FILES = 200

# The default group that `join_ranks` made, until the first World adopts it.
_unclaimed_default: list[dist.ProcessGroup | None] = []


def join_ranks(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    if size > 1:
        os.environ.setdefault(_LAZY_CONNECTIONS, "1")  # It stays set, for the groups of the parallel axes.
        _check_open_file_limit(device, rank, size)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    _unclaimed_default[:] = [dist.group.WORLD] if size > 1 else []


def _check_open_file_limit(device: torch.device, rank: int, ranks: int) -> None:
    raise_open_file_limit()
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if device.type == "cpu" or os.environ[_LAZY_CONNECTIONS] != "1":
        who, per_rank = f"Each of {ranks} ranks", _MESH_SOCKETS_PER_RANK
    else:
        who, per_rank = f"Rank {rank} of {ranks}", _STORE_SOCKETS_PER_RANK if rank == 0 else 0
    needed = per_rank * ranks + _OTHER_OPEN_FILES
    if limit != resource.RLIM_INFINITY and limit < needed:
        raise UserError(
            f"{who} needs about {needed} open files, and {socket.gethostname()} allows {limit}. "
            "Raise the hard limit, which `ulimit -Hn` shows."
        )


def device_for_sizes(group: dist.ProcessGroup | None, device: torch.device) -> torch.device:
    """Return the device on which to exchange sizes: the CPU if the group supports it, which avoids a GPU sync."""
    return torch.device("cpu") if device.type != "cuda" or "cpu" in dist.get_backend_config(group) else device


def stay_on_loopback() -> None:
    """Keep gloo and NCCL on the loopback interface, for a job on one host. They would listen on a public address."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")


class Place(NamedTuple):
    """A rank's `position` among the `size` ranks of its kind. The most numerous kind has `largest_size` ranks."""

    position: int
    size: int
    largest_size: int


class World:
    """The ranks of a job: all of torch.distributed's, or only this process if `alone`.

    All ranks must make the same calls in the same order. The calls use gloo. No two Worlds share a process group,
    so a second World may be used from a second thread.

    Every call waits for all ranks. Only `gather` gives each rank data in proportion to the number of ranks, so prefer
    the others.
    """

    def __init__(self, device: torch.device | str = "cpu", *, alone: bool = False) -> None:
        self.device = torch.device(device)
        alone = alone or not dist.is_initialized()
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.group = _host_group() if self.size > 1 else None
        self.ticks = 0
        self._long_work: set[object] = set()
        self._tree = Tree(self.group, self.rank, self.size)
        self.barrier()  # This opens the sockets, so that a lack of them shows now.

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

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.find(None)

    def find(self, value: _T | None) -> _T | None:
        """Return the JSON data of the lowest rank that gives something other than None, or else None."""
        return self._all_reduce(value, lambda lower, higher: higher if lower is None else lower)

    def any(self, condition: bool) -> bool:
        """Whether `condition` is true on any rank."""
        return self._all_reduce(condition, operator.or_)

    def sum(self, numbers: Mapping[str, _Number]) -> dict[str, _Number]:
        """Add up the numbers of each name over the ranks. A rank may leave a name out."""

        def add(lower: dict[str, _Number], higher: dict[str, _Number]) -> dict[str, _Number]:
            return lower | {name: lower.get(name, 0) + number for name, number in higher.items()}

        return self._all_reduce(dict(numbers), add)

    def union(self, items: Iterable[_Item]) -> list[_Item]:
        """Return the items that any rank gives, sorted and without repeats."""
        return self._all_reduce(sorted(set(items)), lambda lower, higher: sorted({*lower, *higher}))

    def place_among(self, kind: Any) -> Place:
        """Return this rank's place among the ranks that give the same JSON data, such as the name of their host."""
        kinds = self.gather_on_first(json.dumps(kind))
        sizes, seen, places = Counter(kinds), Counter[str](), []
        largest = max(sizes.values(), default=0)
        for own in kinds:
            places.append(Place(seen[own], sizes[own], largest))
            seen[own] += 1
        return Place(*self._tree.scatter(places))

    def gather(self, value: Any) -> list[Any]:
        """All-gather JSON data, and return a list indexed by rank."""
        return self._all_reduce([value], operator.add)

    def gather_on_first(self, value: Any) -> list[Any]:
        """Gather JSON data on rank 0. The other ranks get an empty list."""
        if self.size == 1:
            return [value]
        # The round trip gives rank 0's own value the types that the others arrive with.
        values = self._tree.reduce([json.loads(json.dumps(value))], operator.add)
        self._tree.broadcast(None)
        return values if self.rank == 0 else []

    def _all_reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        return value if self.size == 1 else self._tree.broadcast(self._tree.reduce(value, combine))

    def each(self, action: Callable[[], _T]) -> _T:
        """Run `action` on every rank. If it raises an expected error on any rank, raise that error on all."""
        failure: Exception | None = None
        try:
            result = action()
        except Exception as error:
            if exit_status(error) not in (EXIT_FAILED, EXIT_MISTAKE):
                raise
            failure = error
        found = self.find(None if failure is None else (self.rank, exit_status(failure), str(failure)))
        if found is None:
            return result
        first_failed, status, message = found
        if failure is not None and first_failed == self.rank:
            raise failure
        raise UserError(message) if status == EXIT_MISTAKE else RunFailed(message)

    def first(self, action: Callable[[], _T]) -> _T:
        """Run `action` on rank 0 alone. All ranks get its result, which must be JSON data, or its error."""
        result: Any = self.each(lambda: action() if self.rank == 0 else None)
        return result if self.size == 1 else self._tree.broadcast(result)

    def close(self) -> None:
        """Destroy the process group that this World created. The default group is left alone."""
        if self.group is not None and dist.is_initialized() and self.group is not dist.group.WORLD:
            dist.destroy_process_group(self.group)
        self.group = None
        self._tree.close()


def _host_group() -> dist.ProcessGroup | None:
    """Reuse megalm's default group, which saves its sockets. A script's own may lack gloo or time out."""
    if _unclaimed_default and _unclaimed_default.pop() is dist.group.WORLD:
        return dist.group.WORLD
    raise_open_file_limit()
    is_unset = _LAZY_CONNECTIONS not in os.environ
    os.environ.setdefault(_LAZY_CONNECTIONS, "1")
    try:
        return dist.new_group(backend="gloo", timeout=PATIENCE)
    finally:
        if is_unset:  # A script that has made the default group decides for its other groups too.
            del os.environ[_LAZY_CONNECTIONS]
