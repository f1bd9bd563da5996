"""Loading the next batches in the background while the current one trains."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, Self, TypeVar

from data_utils.errors import DataError

_T = TypeVar("_T")


class Prefetcher(Generic[_T]):
    """Prefetches batches: a background thread calls `fetch` for the `depth` indices after the last one requested.

    `fetch` must depend on its index alone: results that nobody asks for, errors too, are dropped.
    It never runs twice at once. With depth 0 there is no thread. `get` is for one caller at a time.
    """

    def __init__(self, fetch: Callable[[int], _T], depth: int = 2) -> None:
        if depth < 0:
            raise DataError(f"The prefetch depth is {depth}. Give 0 to turn prefetching off, or more.")
        self._fetch = fetch
        self._depth = depth
        self._futures: dict[int, Future[_T]] = {}
        self._queue: deque[tuple[int, Future[_T]]] = deque()
        self._changed = threading.Condition()
        self._closed = False
        # A daemon, unlike an executor's thread, cannot keep a failed job from exiting.
        self._thread = threading.Thread(target=self._work, name="prefetch", daemon=True)
        if depth:
            self._thread.start()

    def get(self, index: int) -> _T:
        """Return `fetch(index)`, or raise its exception. Indices may be requested in any order."""
        if self._closed:
            raise RuntimeError("The prefetcher is closed")
        if not self._depth:
            return self._fetch(index)
        with self._changed:
            wanted = range(index, index + self._depth + 1)
            waiting = {i for i, _ in self._queue} | (set(wanted) - set(self._futures))
            self._futures = {i: self._futures.get(i) or Future() for i in wanted}
            self._queue = deque((i, self._futures[i]) for i in wanted if i in waiting)
            self._changed.notify()
        return self._futures.pop(index).result()

    def close(self) -> None:
        """Stop the background thread, after waiting for its current call to return."""
        with self._changed:
            self._closed = True
            for _, future in self._queue:
                future.cancel()
            self._changed.notify()
        if self._depth:
            self._thread.join()
        self._futures.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                index, future = self._queue.popleft()
            try:
                future.set_result(self._fetch(index))
            except BaseException as error:  # Even an exit must reach the caller, who would wait for ever.
                future.set_exception(error)
