"""Training loops that stay alive in processes of their own, and are handed the machine in turn.

A shared machine's speed swings from minute to minute. Turns of a few seconds meet the same load.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megalm.runtime.hardware import peak_memory

Stepped = Callable[[float], None]  # A loop calls it after each step, with the work done: tokens, as a rule.


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Runner(NamedTuple):
    """`loop(stepped, *arguments)` steps for ever, in an empty folder, on each of `ranks` processes."""

    loop: Callable[..., None]
    arguments: Sequence[Any] = ()
    ranks: int = 1
    threads: int | None = None


@dataclass
class Record:
    """The work a second of each turn, and the peak of the first rank."""

    rates: list[float] = field(default_factory=list)
    peak_mib: float = 0.0

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def over(self, other: "Record") -> list[float]:
        return [own / theirs for own, theirs in zip(self.rates, other.rates, strict=True)]


def race(runners: dict[str, Runner], turns: int, steps: int, warm_up: int = 2) -> dict[str, Record]:
    records = {name: Record() for name in runners}
    with ExitStack() as stack:
        pipes = {name: start(runner, stack) for name, runner in runners.items()}
        for turn in range(1 + turns):
            for name, own in pipes.items():
                for pipe in own:
                    pipe.send(steps if turn else warm_up)
                try:
                    (rate, records[name].peak_mib), *_ = [pipe.recv() for pipe in own]
                except EOFError:
                    sys.exit(f"{name} failed, as its messages above tell.")
                records[name].rates += [rate] * bool(turn)
    return records


def start(runner: Runner, stack: ExitStack, log: Path | None = None) -> list[Connection]:
    """A pipe to each rank, which lives until `stack` closes. Send it a number of steps, and it answers with their
    work a second and its peak memory in MiB. The ranks' messages go to `log`, or else to the standard error.
    """
    context, pipes = multiprocessing.get_context("spawn"), []
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    for rank in range(runner.ranks):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(runner, rank, folder, theirs, log))
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        pipes.append(ours)
    return pipes


def _serve(runner: Runner, rank: int, folder: str, pipe: Connection, log: Path | None) -> None:
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), 2)
    os.chdir(folder)
    os.dup2(2, 1)  # The standard output is the table's.
    if runner.threads:
        torch.set_num_threads(runner.threads)
    if runner.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=runner.ranks, rank=rank)
    left, work, began = pipe.recv(), 0.0, time.perf_counter()

    def stepped(amount: float) -> None:
        nonlocal left, work, began
        left, work = left - 1, work + amount
        if not left:
            if device().type == "cuda":
                torch.cuda.synchronize()
            pipe.send((work / (time.perf_counter() - began), peak_memory(device()) / 2**20))
            left, work, began = pipe.recv(), 0.0, time.perf_counter()

    runner.loop(stepped, *runner.arguments)
