"""Running all of the doctor's checks, from the quickest to the slowest."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from megalm.parallel import process_groups
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.world import World
from megalm.tools.doctor.cluster import examine_cluster
from megalm.tools.doctor.kernel_report import check_kernels
from megalm.tools.doctor.layouts import verify_layouts
from megalm.tools.doctor.matmul_peak import measure_matmuls
from megalm.tools.doctor.short_run import time_short_run
from megalm.tools.doctor.workspace import Workspace, open_workspace, process_settings

_log = logging.getLogger(__name__)

# The checks that train a model. Each returns its findings and a list of problems.
_RUNS: dict[str, Callable[[World, Workspace], tuple[Any, list[str]]]] = {
    "verify": verify_layouts,
    "short_run": time_short_run,
}


def examine(world: World, paths: Sequence[str] = (), *, quick: bool = False) -> dict[str, Any]:
    """Return the findings as JSON data, the same on every rank. "problems" lists what would harm a job.

    `quick` checks only the hosts, the `paths` and the all-reduce.
    """
    findings = examine_cluster(world, paths)
    if quick:
        return findings
    problems: list[str] = findings.pop("problems")
    skipped: dict[str, str] = {}
    with ExitStack() as stack:
        stack.enter_context(process_settings())
        with process_groups(world, "ddp"):  # Each rank is a tensor group of its own.
            for key, check in (("kernels", check_kernels), ("matmul", measure_matmuls)):
                findings[key], found = check(world)
                problems += found

        findings |= dict.fromkeys(_RUNS)
        try:
            workspace = stack.enter_context(open_workspace(world, paths, len(findings["hosts"])))
        except UserError as error:
            _log.warning("Skipping verify and the short run. %s", error)
            skipped = dict.fromkeys(_RUNS, str(error))
        else:
            for key, run in _RUNS.items():
                try:
                    findings[key], found = run(world, workspace)
                except (UserError, RunFailed) as error:  # All ranks raise these together.
                    found = [f"The {key} check could not finish. {error}"]
                problems += found
    return {**findings, "skipped": skipped, "problems": problems}
