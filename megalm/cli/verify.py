import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from megalm.cli import launch_options as launching
from megalm.cli.config_options import ConfigFile, Imports, Overrides, Phase, config_with_data, import_files
from megalm.runtime.errors import EXIT_FAILED, EXIT_FINISHED

if TYPE_CHECKING:
    from megalm.runtime.world import World


def command(
    config: ConfigFile,
    overrides: Overrides = None,
    imports: Imports = None,
    shrink: Annotated[bool, Option("--shrink", help="Use a small model and batch in this layout.")] = False,
    steps: Annotated[int, Option(min=2, help="How many training steps to compare.")] = 4,
    phase: Phase = None,
    nproc: launching.Nproc = None,
    hostfile: launching.Hostfile = None,
    master_addr: launching.MasterAddr = None,
    master_port: launching.MasterPort = None,
    ssh: launching.Ssh = None,
    export: launching.Export = None,
) -> None:
    """Check that a config's parallel layout matches a single-process run, and name the first tensor that differs.

    It compares initial weights, outputs, losses, gradients and a resume in each direction, in fp32, and prints
    JSON. It runs under any launcher that `train` does. A difference gives exit status 1.

    Example: megalm verify quickstart data.train=notes.txt parallel.pipeline=2 --shrink --nproc 4
    """
    launch = launching.Launch(nproc, hostfile, master_addr, master_port, ssh, export)
    overrides = overrides or []
    import_flags = import_files(imports)
    loaded = None if launch.is_rank else config_with_data(config, overrides)

    from megalm.tools.verify import verify_config
    from megalm.training.run import check_run, config_of_phase, with_chosen_layout

    if loaded is not None and launch.starts_ranks:
        check_run(config_of_phase(loaded, phase), launch.ranks, prepare=False)
        flags = [
            f"--steps={steps}",
            *(["--shrink"] if shrink else []),
            *([f"--phase={phase}"] if phase else []),
        ]
        arguments = ["verify", *import_flags, *flags, "--", config, *overrides]
        raise Exit(launch.start(arguments, loaded.run.hang_timeout, time.time()))

    def work(world: "World", set_hang_timeout: Callable[[float], None]) -> int:
        run_config = config_of_phase(loaded or config_with_data(config, overrides), phase)
        set_hang_timeout(run_config.run.hang_timeout)
        run_config = with_chosen_layout(run_config, world)
        verdict = verify_config(run_config, world, steps=steps, shrink=shrink)
        if world.rank == 0:
            parallel = run_config.parallel
            layout = {"layout": parallel.describe(world.size), "backend": parallel.backend}
            print(json.dumps({"same": bool(verdict), **layout, **asdict(verdict)}, indent=2), flush=True)
            print(verdict if verdict else f"megalm: {verdict}", file=sys.stderr, flush=True)
        return EXIT_FINISHED if verdict else EXIT_FAILED

    raise Exit(launch.join(work))
