"""Comparing each kernel with its reference on every rank, and merging the outcomes."""

import logging
import math
import socket
from typing import Any

import torch

from megalm.runtime.world import World
from megalm.tools.doctor.kernels import FellBack, Kernel, NotAvailable, kernels

_log = logging.getLogger(__name__)

_WORST_FIRST = FAILED, NOT_AVAILABLE, PASSED = "failed", "not available", "passed"


def check_kernels(world: World) -> tuple[list[dict[str, Any]], list[str]]:
    """Return an entry for each kernel, with its worst status and largest error on any rank, and the problems."""
    _log.info("Comparing each kernel with its reference.")
    hosts, entries, problems = world.gather(socket.gethostname()), [], []
    for kernel in kernels(world.device):
        with world.taking_its_time():  # Some of them compile.
            outcomes = world.gather(_outcome(kernel, world.device))
        status = min((outcome["status"] for outcome in outcomes), key=_WORST_FIRST.index)
        worst = {rank: outcome for rank, outcome in enumerate(outcomes) if outcome["status"] == status}
        error = max((found["error"] for found in worst.values() if found["error"] is not None), default=None)
        entry = {"name": kernel.name, "status": status, "error": error, "tolerance": kernel.tolerance}
        if status != PASSED:
            entry |= {"ranks": list(worst), "reason": next(iter(worst.values()))["reason"]}
        entries.append(entry)
        if status == FAILED:
            problems += [
                f'The kernel "{kernel.name}" failed on rank {rank} on {hosts[rank]}. {outcome["reason"]}'
                for rank, outcome in worst.items()
            ]
    return entries, problems


def _outcome(kernel: Kernel, device: torch.device) -> dict[str, Any]:
    def outcome(status: str, reason: str | None = None, error: float | None = None) -> dict[str, Any]:
        return {"status": status, "reason": reason, "error": None if error is None else float(f"{error:.2g}")}

    try:
        error = kernel.compare(device)
    except NotAvailable as cause:
        return outcome(NOT_AVAILABLE, str(cause))
    except FellBack as cause:
        return outcome(FAILED, f"It fell back to its reference: {cause}")
    except Exception as cause:
        _log.debug("%s failed.", kernel.name, exc_info=True)
        first_line = str(cause).strip().partition("\n")[0]
        return outcome(FAILED, f"It raised {type(cause).__name__}: {first_line}")
    if not math.isfinite(error):  # JSON has no such number.
        return outcome(FAILED, "Its results are not finite.")
    if error > kernel.tolerance:
        reason = f"Its relative error is {error:.2g}, above the tolerance of {kernel.tolerance:g}."
        return outcome(FAILED, reason, error)
    return outcome(PASSED, error=error)
