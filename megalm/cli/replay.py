import json
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from megalm.cli import launch_options as launching
from megalm.cli.config_options import Imports, import_files
from megalm.runtime.errors import EXIT_FAILED, EXIT_FINISHED

if TYPE_CHECKING:
    from megalm.config import Config
    from megalm.runtime.launch import SetHangTimeout
    from megalm.runtime.world import World


def command(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder. It may be in use, or read-only.")],
    step: Annotated[int, Option(min=1, metavar="N", help="The step to run again.")],
    overrides: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE]...", help="Another layout, micro-batch, precision or place of the data."
        ),
    ] = None,
    imports: Imports = None,
    samples: Annotated[int, Option(min=1, help="Show the text of this many of the worst samples.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every step and layer.")] = False,
    nproc: launching.Nproc = None,
    hostfile: launching.Hostfile = None,
    master_addr: launching.MasterAddr = None,
    master_port: launching.MasterPort = None,
    ssh: launching.Ssh = None,
    export: launching.Export = None,
) -> None:
    """Run one step of a run again, and say whether its data or its hardware made the loss.

    It starts from the checkpoint before that step, on any layout, and never writes to the run. If the recorded
    loss comes back, it shows the samples, sources and layers behind it. If the replay departs from the record, it
    names the first step that does, and exits with status 1.

    Example: megalm replay runs/mine --step 1200 --nproc 2
    """
    launch = launching.Launch(nproc, hostfile, master_addr, master_port, ssh, export)
    overrides, folder = overrides or [], Path(run).expanduser()
    import_flags = import_files(imports)

    from megalm.inference.terminal import show
    from megalm.tools.replay import check_replay, format_replay, replay, replay_as_json
    from megalm.training.run import tune_allocator

    if launch.starts_ranks:
        config = check_replay(folder, step, overrides, launch.ranks)
        flags = [f"--step={step}", f"--samples={samples}", *(["--json"] if as_json else [])]
        arguments = ["replay", *import_flags, *flags, "--", run, *overrides]
        raise Exit(launch.start(arguments, config.run.hang_timeout, time.time()))

    def work(world: "World", set_hang_timeout: "SetHangTimeout") -> int:
        def prepare(config: "Config") -> None:
            set_hang_timeout(config.run.hang_timeout, tempfile.gettempdir())  # Its dumps stay out of the run.
            tune_allocator(config, world.device)

        found = replay(folder, step, overrides, world, samples=samples, prepare=prepare)
        if world.rank == 0:
            show(json.dumps(replay_as_json(found), indent=2) if as_json else format_replay(found))
        return EXIT_FAILED if found.verdict.departure else EXIT_FINISHED

    raise Exit(launch.join(work))
