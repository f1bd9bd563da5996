"""From a dataset or a DataLoader to each rank's micro-batches. No step spans two epochs."""

import functools
import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate, get_worker_info

import mpu
from data_utils.sampling import permute, shuffle_key
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import cpu_cores
from megalm.runtime.signals import STOP_SIGNALS
from megalm.runtime.world import World
from megalm.tasks import rank_slice

Collate = Callable[[list[Any]], Any]

_WORKERS = 4

_SHUFFLED_AT_ONCE = 4096  # A few rows cost nearly as much.


class Piece(NamedTuple):
    """A collated micro-batch. One that is not `real` keeps a rank in step, and carries no weight."""

    data: Any
    real: bool = True
    first_row: int = 0  # In the global batch.


def default_workers(device: torch.device) -> int:
    """On the CPU, only cores that the ranks leave idle: workers would otherwise slow every matmul."""
    cores = len(cpu_cores())
    if device.type == "cpu":
        cores -= torch.get_num_threads() * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if multiprocessing.current_process().daemon else max(0, min(_WORKERS, cores))


class Feed:
    """`identity` is what a position in the data depends on."""

    steps_per_epoch: int
    identity: dict[str, int]

    def __init__(self) -> None:
        self._steps: Any = None
        self._next = 0

    def passes(self, steps: int) -> int:
        """The micro-batches that a rank runs in so many steps from the start."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        whole, last = self._passes_of(0), self._passes_of(self.steps_per_epoch - 1)
        return epochs * (whole * (self.steps_per_epoch - 1) + last) + rest * whole

    def _passes_of(self, place: int) -> int:
        raise NotImplementedError

    def _from(self, done: int) -> Iterator[list[Piece]]:
        raise NotImplementedError

    def pieces(self, step: int) -> list[Piece]:
        """Those of `step`, from 1."""
        if step != self._next:
            self.close()
            self._steps = self._from(step - 1)
        self._next = step + 1
        return next(self._steps)

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps, self._next = None, 0


@dataclass
class _Keyed:
    """A dataset of whole micro-batches. What an example draws goes by its epoch and number, and no worker."""

    dataset: Any
    collate: Collate
    seed: int

    def __getitem__(self, order: tuple[int, list[int]]) -> Any:
        epoch, numbers = order
        with nullcontext() if get_worker_info() else generators.preserved():
            examples = []
            for number in numbers:
                generators.seed_host(shuffle_key(self.seed, "example", epoch, number) % 2**62)
                examples.append(self.dataset[number])
            return self.collate(examples)


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(worker: int) -> None:
    """A scheduler signals every process of a job, and the rank needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _loaded(batches: _Keyed, orders: Any, workers: int) -> Iterator[Any]:
    options: Any = {"collate_fn": _unchanged, "worker_init_fn": _ignore_stop_signals, "num_workers": workers}
    loader: Any = DataLoader(batches, None, sampler=orders, generator=torch.Generator(), **options)  # type: ignore[arg-type]
    iterator = iter(loader)
    try:
        yield from iterator
    finally:
        if workers:
            iterator._shutdown_workers()


class DatasetFeed(Feed):
    """The global batch of a step is the same on any layout. With `seed`, each epoch is shuffled anew."""

    def __init__(
        self,
        dataset: Any,
        collate: Collate | None,
        global_batch: int,
        micro_batch: int,
        seed: int,
        workers: int,
    ) -> None:
        super().__init__()
        self._batches = _Keyed(dataset, collate or default_collate, seed)
        self._size, self._global_batch, self._micro_batch = len(dataset), global_batch, micro_batch
        self._workers = workers
        self.steps_per_epoch = -(-self._size // global_batch)
        self.identity = {"examples": self._size, "global_batch": global_batch, "seed": seed}

    def _rows(self, place: int) -> np.ndarray:
        return np.arange(place * self._global_batch, min(self._size, (place + 1) * self._global_batch))

    def _passes_of(self, place: int) -> int:
        return -(-len(self._rows(place)) // (self._micro_batch * mpu.get_data_parallel_world_size()))

    def _from(self, done: int) -> Iterator[list[Piece]]:
        rank, ranks = mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
        places: deque[tuple[bool, int]] = deque()

        steps_at_once = -(-_SHUFFLED_AT_ONCE // self._global_batch)

        @functools.lru_cache(1)
        def shuffled(epoch: int, block: int) -> np.ndarray:
            size = steps_at_once * self._global_batch
            rows = np.arange(block * size, min(self._size, (block + 1) * size))
            return permute(rows, self._size, shuffle_key(self._batches.seed, "epoch", epoch))

        def orders() -> Iterator[tuple[int, list[int]]]:
            for step in itertools.count(done):
                epoch, place = divmod(step, self.steps_per_epoch)
                block, within = divmod(place, steps_at_once)
                numbers = shuffled(epoch, block)[within * self._global_batch :][: self._global_batch].tolist()
                part = rank_slice(len(numbers), self._micro_batch, rank, ranks)
                for first in part.rows[:: self._micro_batch]:
                    places.append((True, first))
                    yield epoch, numbers[first : min(first + self._micro_batch, part.rows.stop)]
                if part.filler:  # Of several rows, since a batch norm refuses one.
                    places.append((False, 0))
                    yield epoch, numbers[: self._micro_batch]

        batches: Any = _loaded(self._batches, orders(), self._workers)
        try:
            for step in itertools.count(done):
                count = self._passes_of(step % self.steps_per_epoch)
                yield [Piece(next(batches), *places.popleft()) for _ in range(count)]
        finally:
            batches.close()


class LoaderFeed(Feed):
    """Each rank reads its own loader as it is. A resumed epoch is read again up to its place."""

    def __init__(self, loader: DataLoader[Any], accumulation: int, seed: int, world: World) -> None:
        super().__init__()
        self._loader, self._accumulation, self._seed = loader, accumulation, seed
        self._length = max(world.gather(len(loader)))
        self.steps_per_epoch = -(-self._length // accumulation)
        self.identity = {"batches": self._length, "accumulation": accumulation}

    def _passes_of(self, place: int) -> int:
        return min(self._accumulation, self._length - place * self._accumulation)

    def _epoch(self, epoch: int) -> Iterator[Piece]:
        loader, rank = self._loader, mpu.get_data_parallel_rank()
        for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
            getattr(sampler, "set_epoch", _unchanged)(epoch)
        with generators.preserved():  # Samplers draw their order now, and a replay must draw the same.
            generators.seed_host(shuffle_key(self._seed, "loader", epoch, rank) % 2**62)
            batches = iter(loader)
            if (data := next(batches, None)) is None:
                raise UserError("The training DataLoader gives no batch.")
        yield Piece(data)
        for data in batches:
            yield Piece(data)
        yield from itertools.repeat(Piece(data, real=False))

    def _from(self, done: int) -> Iterator[list[Piece]]:
        first, place = divmod(done, self.steps_per_epoch)
        with generators.preserved():
            has_own_stream = self._loader.generator or getattr(self._loader.sampler, "generator", None)
            for epoch in range(first if has_own_stream else 0):
                deque(itertools.islice(self._epoch(epoch), self._length + 1), 0)
            pieces = self._epoch(first)
            deque(itertools.islice(pieces, place * self._accumulation), 0)
        for epoch in itertools.count(first + 1):
            for own in range(place, self.steps_per_epoch):
                yield list(itertools.islice(pieces, self._passes_of(own)))
            if next(pieces).real:
                raise UserError(
                    f"The training DataLoader gives more than the {self._length} batches of its len()."
                )
            pieces, place = self._epoch(epoch), 0


def dealt_batches(loader: Any, world: World) -> Iterator[Piece]:
    """This rank's share of the batches of a `loader` that stands for a whole set. All ranks get equally many.

    Batch n goes to data-parallel rank n mod their number, so no batch depends on the layout.
    """
    rank, ranks = mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
    if not _can_be_read_by_number(loader):
        generators.seed_host(0)  # If it shuffles, then alike on all ranks.
        batches = iter(loader)
        while turn := list(itertools.islice(batches, ranks)):
            yield Piece(turn[rank % len(turn)], rank < len(turn))
        return
    if len(set(sizes := world.gather(len(loader.dataset)))) > 1:
        raise UserError(f"Evaluation needs the whole set on every rank, and theirs have {sizes} examples.")
    orders = world.first(lambda: whole_set(loader))
    turns = [orders[first : first + ranks] for first in range(0, len(orders), ranks)]
    own = [(0, turn[rank % len(turn)]) for turn in turns]
    batches = _loaded(_Keyed(loader.dataset, loader.collate_fn, 0), own, min(loader.num_workers, len(own)))
    for data, turn in zip(batches, turns, strict=True):
        yield Piece(data, rank < len(turn))


def _can_be_read_by_number(loader: Any) -> bool:
    """Or else every rank has to read all of it, to keep what its own class or its workers' set-up does."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and loader.worker_init_fn is None
    if not is_plain and isinstance(loader.sampler, DistributedSampler) and loader.sampler.num_replicas > 1:
        raise UserError(
            "Evaluation deals the batches out itself. Give this DataLoader no DistributedSampler."
        )
    return is_plain and loader.batch_sampler is not None


def whole_set(loader: Any) -> list[list[int]]:
    """The dataset indices of each batch that `loader` stands for, over all ranks."""
    batches, size = loader.batch_sampler, len(loader.dataset)
    if isinstance(getattr(batches, "sampler", None), DistributedSampler):  # It would repeat some examples.
        step = batches.batch_size
        return [list(range(first, min(size, first + step))) for first in range(0, size, step)]
    return [list(map(int, numbers)) for numbers in batches]
