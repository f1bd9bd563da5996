import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from megalm.cli import launch_options as launching
from megalm.runtime.errors import EXIT_FAILED, EXIT_FINISHED

if TYPE_CHECKING:
    from megalm.runtime.world import World

_HANG_SECONDS = 120


def command(
    path: Annotated[list[str] | None, Option(help="A path that all hosts must share. Repeatable.")] = None,
    quick: Annotated[bool, Option("--quick", help="Check only hosts, paths and the all-reduce.")] = False,
    nproc: launching.Nproc = None,
    hostfile: launching.Hostfile = None,
    master_addr: launching.MasterAddr = None,
    master_port: launching.MasterPort = None,
    ssh: launching.Ssh = None,
    export: launching.Export = None,
    dry_run: launching.DryRun = False,
) -> None:
    """Check the hosts, the fast kernels and the parallel layouts, measure the speeds, and print it all as JSON.

    It runs under any launcher that `train` does, and by default on all of this host's GPUs. A problem gives exit
    status 1.

    Example: megalm doctor --hostfile hosts --path /shared/runs
    """
    launch = launching.Launch(nproc, hostfile, master_addr, master_port, ssh, export, dry_run)
    if nproc is None and hostfile is None and not launch.is_rank:
        import torch

        launch = replace(launch, nproc=torch.cuda.device_count() or None)
    if launch.starts_ranks:
        arguments = ["doctor", *(f"--path={name}" for name in path or ()), *(["--quick"] if quick else [])]
        raise Exit(launch.start(arguments, _HANG_SECONDS, time.time()))

    def work(world: "World", set_hang_timeout: Callable[[float], None]) -> int:
        from megalm.tools.doctor import examine

        set_hang_timeout(_HANG_SECONDS)
        findings = examine(world, path or (), quick=quick)
        if world.rank == 0:
            print(json.dumps(findings, indent=2), flush=True)
            for problem in findings["problems"]:
                print(f"megalm: {problem}", file=sys.stderr, flush=True)
        return EXIT_FAILED if findings["problems"] else EXIT_FINISHED

    raise Exit(launch.join(work))
