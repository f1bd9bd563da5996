import json
import math
import os
import time
from typing import TYPE_CHECKING, Annotated

import typer

from megalm.cli import launch_options as launching
from megalm.cli.config_options import ConfigFile, Overrides, config_with_data
from megalm.runtime.environment import STARTED
from megalm.runtime.errors import EXIT_FINISHED, EXIT_INTERRUPTED

if TYPE_CHECKING:
    from megalm.runtime.launch import SetHangTimeout
    from megalm.runtime.world import World


def command(
    config: ConfigFile,
    overrides: Overrides = None,
    nproc: launching.Nproc = None,
    hostfile: launching.Hostfile = None,
    master_addr: launching.MasterAddr = None,
    master_port: launching.MasterPort = None,
    ssh: launching.Ssh = None,
    export: launching.Export = None,
    dry_run: launching.DryRun = False,
    max_restarts: Annotated[
        int,
        typer.Option(min=0, help="After a crash or a hang, go on from the last checkpoint this many times."),
    ] = 0,
    profile: Annotated[
        bool, typer.Option("--profile", help="Trace three steps into the run's profile folder.")
    ] = False,
) -> None:
    """Train a model. The same command, run again, resumes.

    Exit status: 0 finished, 1 failed, 2 a mistake in the input, 75 interrupted and saved.

    Example: megalm train quickstart run.dir=runs/mine data.train=notes.txt parallel.tensor=2 --nproc 2
    """
    started = float(os.environ.get(STARTED, time.time()))
    overrides = ["train.profile_steps=3"] * profile + (overrides or [])
    launch = launching.Launch(nproc, hostfile, master_addr, master_port, ssh, export, dry_run, max_restarts)
    loaded = (
        None if launch.is_rank else config_with_data(config, overrides)
    )  # Before torch, to answer a typo quickly.

    from megalm.training.run import check_run, train, tune_allocator

    if loaded is not None and launch.starts_ranks:
        check_run(loaded, launch.ranks, prepare=not dry_run)
        arguments = ["train", "--", config, *overrides]
        raise typer.Exit(launch.start(arguments, loaded.run.hang_timeout, started, loaded.parallel))

    def work(world: "World", set_hang_timeout: "SetHangTimeout") -> int:
        own = loaded or config_with_data(config, overrides)
        set_hang_timeout(own.run.hang_timeout, own.run.dir)
        tune_allocator(own, world.device)
        result = train(own, world, started=started)
        if world.rank == 0:
            losses = {
                key: value
                for key, value in result.metrics.items()
                if key.endswith("loss") and math.isfinite(value)
            }
            facts = {"status": result.status, "run": own.run.dir, "step": result.step, **losses}
            skipped = {"skipped_steps": result.skipped_steps} if result.skipped_steps else {}
            print(json.dumps(facts | skipped), flush=True)
        return EXIT_INTERRUPTED if result.status == "interrupted" else EXIT_FINISHED

    raise typer.Exit(launch.join(work))
