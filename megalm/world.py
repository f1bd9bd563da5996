"""All the ranks of a job, and how they agree on things that are not tensors."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megalm.errors import EXIT_FAILED, EXIT_MISTAKE, RunFailed, UserError, exit_status

_T = TypeVar("_T")

# A rank may wait for another's data or disk for any time. It is the watchdog that ends a hung job.
PATIENCE = timedelta(days=20)


def join_ranks(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)


def device_for_sizes(group: dist.ProcessGroup | None, device: torch.device) -> torch.device:
    """Where numbers that the hosts need should travel: between the hosts if they can, so that no GPU is waited for."""
    return torch.device("cpu") if device.type != "cuda" or "cpu" in dist.get_backend_config(group) else device


def stay_on_loopback() -> None:
    """For a job on one host. gloo and NCCL would listen on its public address."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")


class World:
    """All of torch.distributed's ranks, or this one `alone`. All must make the same calls in the same order.

    It talks over a gloo group of its own, so a second World may be used from a second thread.
    """

    def __init__(self, device: torch.device | str = "cpu", *, alone: bool = False) -> None:
        self.device = torch.device(device)
        alone = alone or not dist.is_initialized()
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.group = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None
        self.ticks = 0
        self._long_work: set[object] = set()

    @property
    def unhurried(self) -> bool:
        return bool(self._long_work)

    def tick(self) -> None:
        """Tell the watchdog that this rank has got something done."""
        self.ticks += 1

    @contextmanager
    def taking_its_time(self) -> Iterator[None]:
        """Work of any length, which the watchdog must not take for a hang."""
        self._long_work.add(work := object())  # It may nest, and another thread may have some too.
        try:
            yield
        finally:
            self._long_work.remove(work)
            self.tick()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON data, by rank."""
        if self.size == 1:
            return [value]
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        longest = torch.tensor(len(text), device="cpu")
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self.group)
        padded = torch.nn.functional.pad(text, (0, int(longest) - len(text)), value=ord(" "))
        texts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(texts, padded, group=self.group)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def each(self, action: Callable[[], _T]) -> _T:
        """Run `action` on every rank. If it ends in a foreseen error on any, that error is raised on all."""
        own: Exception | None = None
        try:
            result = action()
        except Exception as error:
            if exit_status(error) not in (EXIT_FAILED, EXIT_MISTAKE):
                raise
            own = error
        failures = self.gather(None if own is None else [exit_status(own), str(own)])
        for rank, failure in enumerate(failures):
            if failure is not None:
                status, message = failure
                if rank == self.rank and own is not None:
                    raise own
                raise UserError(message) if status == EXIT_MISTAKE else RunFailed(message)
        return result

    def first(self, action: Callable[[], _T]) -> _T:
        """Run `action` on rank 0 alone. All ranks get its result, which must be JSON data, or its error."""
        return self.gather(self.each(lambda: action() if self.rank == 0 else None))[0]

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
            self.group = None
