import json
import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from megalm.environment import STARTED, rank_environment
from megalm.errors import EXIT_FINISHED, EXIT_INTERRUPTED, UserError

if TYPE_CHECKING:
    from megalm.world import World


def command(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A YAML file. docs/config.md lists its keys.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=3e-4. Values are YAML."),
    ] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Start this many ranks on this host.")] = None,
    max_restarts: Annotated[
        int,
        typer.Option(min=0, help="After a crash or a hang, go on from the last checkpoint this many times."),
    ] = 0,
) -> None:
    """Train a model. The same command, run again, resumes.

    Exit status: 0 finished, 1 failed, 2 a mistake in the input, 75 interrupted and saved.
    """
    from megalm.config import load_config

    started, overrides = float(os.environ.get(STARTED, time.time())), overrides or []
    launched = rank_environment() is not None
    loaded = (
        None if launched else load_config(config, overrides)
    )  # Before torch, for a quick answer to a typo.

    from megalm.launch import launch_local, run_as_rank
    from megalm.run import check_run, train

    if loaded is not None and ((nproc or 1) > 1 or max_restarts):
        check_run(loaded, nproc or 1)
        arguments = ["-m", "megalm", "train", "--", config, *overrides]
        options = {"hang_timeout": loaded.run.hang_timeout, "started": started}
        raise typer.Exit(launch_local(arguments, nproc or 1, max_restarts=max_restarts, **options))

    def work(world: "World", set_hang_timeout: Callable[[float], None]) -> int:
        if launched and (nproc or max_restarts):
            raise UserError(
                "A launcher started this process already, so leave out --nproc and --max-restarts."
            )
        own = loaded or load_config(config, overrides)
        set_hang_timeout(own.run.hang_timeout)
        result = train(own, world, started=started)
        if world.rank == 0:
            losses = {
                key: value
                for key, value in result.metrics.items()
                if key.endswith("loss") and math.isfinite(value)
            }
            print(
                json.dumps({"status": result.status, "run": own.run.dir, "step": result.step, **losses}),
                flush=True,
            )
        return EXIT_INTERRUPTED if result.status == "interrupted" else EXIT_FINISHED

    raise typer.Exit(run_as_rank(work))
