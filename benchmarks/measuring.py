"""What the benchmarks share."""

import multiprocessing
import sysconfig
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")

# Real text that every Python has.
TEXT = str(Path(sysconfig.get_path("stdlib")) / "pydoc_data" / "topics.py")


def in_fresh_process(function: Callable[..., _T], *arguments: Any) -> _T:
    """So that one measurement's memory and threads do not count in the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
