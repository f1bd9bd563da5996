"""Reading torch's flight recorders of collectives. They have only private names, which are confined to this file."""

import faulthandler
import json
from dataclasses import dataclass
from pathlib import Path

from torch._C import _distributed_c10d as c10d

# gloo and NCCL each have a recorder. Each function has a twin that ends in _json. A CPU build lacks NCCL's.
_DUMP_FUNCTIONS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}


@dataclass(frozen=True)
class Collectives:
    """Sequence numbers, summed over a rank's process groups.

    With NCCL, the host enqueues far ahead of the GPU. `started` is known only with TORCH_NCCL_ENABLE_TIMING=1.
    """

    enqueued: int = 0
    started: int = 0
    completed: int = 0

    @property
    def in_flight(self) -> bool:
        return self.enqueued > self.completed


def _recorders() -> dict[str, str]:
    return {backend: function for backend, function in _DUMP_FUNCTIONS.items() if hasattr(c10d, function)}


def count_collectives() -> Collectives:
    """Read this rank's sequence numbers. It makes no CUDA call, so it returns even if the GPU is stuck."""
    by_backend = [_count(backend, function) for backend, function in _recorders().items()]
    return Collectives(*map(sum, zip(*by_backend, strict=True)))


def _count(backend: str, function: str) -> tuple[int, int, int]:
    trace = json.loads(getattr(c10d, f"{function}_json")(includeCollectives=backend == "gloo"))
    enqueued, started, completed = (
        sum(max(0, int(group[f"last_{state}_collective"])) for group in trace["pg_status"].values())
        for state in ("enqueued", "started", "completed")  # -1 stands for none.
    )
    # gloo's threads finish out of order, so the collective that completed last need not be the latest one.
    if entries := trace.get("entries"):
        completed = enqueued - sum(not entry["retired"] for entry in entries)
    return enqueued, started, completed


def write_dumps(folder: Path, rank: int) -> None:
    """Write this rank's thread stacks, and its latest collectives in the format that `torchfrtrace` reads."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"stacks_rank_{rank}.txt").open("x") as file:
        faulthandler.dump_traceback(file)
    for backend, function in _recorders().items():
        (folder / f"{backend}_trace_rank_{rank}").write_bytes(getattr(c10d, function)())
