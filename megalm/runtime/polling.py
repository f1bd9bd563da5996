"""Waiting for something that can only be polled."""

import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def poll(check: Callable[[], _T], timeout: float, interval: float = 0.05) -> _T:
    """Call `check` until its result is true or `timeout` seconds have passed, and return its last result."""
    deadline = time.monotonic() + timeout
    while not (result := check()) and time.monotonic() < deadline:
        time.sleep(interval)
    return result
