"""Heartbeats from long-running work, so that a process which waits for it can tell slow from stuck."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listeners: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("progress_listeners", default=())


def report_progress() -> None:
    """Call this after each small step of a loop that can run for long. It is cheap enough for every record."""
    for listener in _listeners.get():
        listener()


@contextmanager
def on_progress(listener: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `listener` whenever this thread reports progress."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
