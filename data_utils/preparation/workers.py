"""Processes that encode batches, and give the results back in order.

These are plain subprocesses because both of multiprocessing's ways fail here: spawning runs the user's
script again, and a fork inherits the file lock and keeps it after its parent is killed. A worker ends
when its input closes, so none outlives its parent. The pickles pass only between these two.
"""

import logging
import os
import pickle
import queue
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from logging.handlers import QueueHandler
from typing import Any

from data_utils.errors import DataError
from data_utils.preparation.batches import Work

_MAX_DEFAULT_WORKERS = 32  # One process reads for all, and cannot feed many more.
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def worker_count(workers: int | None) -> int:
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MAX_DEFAULT_WORKERS)
    if workers < 0:
        raise DataError(f"workers is {workers}. Give 1 or more, or 0 to tokenize in this process.")
    return workers


def encode_in_order(items: Iterator[Any], encoder: Any, workers: int) -> Generator[Any, None, None]:
    """Yield the items in order, with its result in place of each `Work`. With 0 workers, this process does it."""
    if not workers:
        yield from (item.run(encoder) if isinstance(item, Work) else item for item in items)
        return
    pool = _Pool(encoder, workers)
    pending: deque[Any] = deque()
    fault = None
    try:
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except DataError as error:  # The shards before a bad record are worth finishing.
                fault = error
                break
            pending.append(pool.submit(item) if isinstance(item, Work) else item)
            if len(pending) > 2 * workers + 1:
                yield _result(pending.popleft())
        yield from map(_result, pending)
        if fault:
            raise fault
    finally:
        pool.close()


def _result(item: Any) -> Any:
    return item.result() if isinstance(item, Future) else item


class _Pool:
    """Worker processes, started on demand. Each is served by one thread of this process."""

    def __init__(self, encoder: Any, workers: int) -> None:
        try:
            self._settings = pickle.dumps(encoder)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise _unpicklable(error) from None
        self._threads = ThreadPoolExecutor(workers, "prepare")
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._logged: set[tuple[str, int]] = set()

    def submit(self, batch: Work) -> Future[Any]:
        return self._threads.submit(self._encode, batch)

    def _encode(self, batch: Work) -> Any:
        try:
            worker, message = self._idle.get_nowait(), pickle.dumps(batch)
        except queue.Empty:
            worker, message = self._start(), pickle.dumps(self._settings) + pickle.dumps(batch)
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(message)
            worker.stdin.flush()
            result, records = pickle.load(worker.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise DataError(
                f"A tokenizer process ended with status {worker.wait()}. If memory ran out, use fewer "
                "workers. Run the same command again to go on."
            ) from None
        self._idle.put(worker)
        for record in records:
            if (record.name, record.lineno) not in self._logged:  # Log it once for all workers.
                self._logged.add((record.name, record.lineno))
                logging.getLogger(record.name).handle(record)
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        worker = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ONE_THREAD},
            start_new_session=True,  # Ctrl-C is for the parent.
        )
        self._started.append(worker)
        return worker

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._started:
            worker.kill()
            with suppress(BrokenPipeError), worker:  # Leaving it closes the pipes and waits.
                pass


def _unpicklable(error: Exception) -> DataError:
    return DataError(
        f"The tokenizer cannot be sent to a worker process ({error}). Define its class in a module that "
        "can be imported, or tokenize in this process with workers=0."
    )


def serve() -> None:
    """Run a worker: read pickled batches from stdin, and write their tokens to stdout."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.getLogger().addHandler(QueueHandler(records))
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), replies:
        sent, settings = pickle.load(requests), None
        while True:
            batch = pickle.load(requests)
            try:
                settings = settings or pickle.loads(sent)
                result = batch.run(settings)
            except Exception as error:  # The parent raises it.
                result = error if settings else _unpicklable(error)
            pickle.dump((result, [records.get() for _ in range(records.qsize())]), replies)
            replies.flush()
