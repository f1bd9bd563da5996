"""What the benchmarks share."""

import multiprocessing
import statistics
import sysconfig
import time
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


def summarize(**rates: list[float]) -> dict[str, Any]:
    """Of two contestants' turns. The ratio is taken over neighbours, which meet the same load from outside."""
    ratios = [round(ours / theirs, 2) for ours, theirs in zip(*rates.values(), strict=True)]
    medians = {name: round(statistics.median(values), 1) for name, values in rates.items()}
    return {**medians, "ratio": statistics.median(ratios), "ratios": ratios}


def in_turns(amount: int, repeats: int, **contestants: Callable[[], Any]) -> dict[str, Any]:
    """The rates at which two functions each get through `amount`."""
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, run in contestants.items():
            began = time.perf_counter()
            run()
            rates[name].append(amount / (time.perf_counter() - began))
    return summarize(**rates)
