import json
import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from megalm.cli import launch_options as launching
from megalm.cli.config_options import ConfigFile, Imports, Overrides, config_with_data, import_files
from megalm.runtime.errors import EXIT_FINISHED, EXIT_INTERRUPTED
from megalm.runtime.restarts import job_start_time

if TYPE_CHECKING:
    from megalm.config import Config, ParallelConfig
    from megalm.runtime.launch import SetHangTimeout
    from megalm.runtime.world import World


def command(
    config: ConfigFile,
    overrides: Overrides = None,
    imports: Imports = None,
    nproc: launching.Nproc = None,
    hostfile: launching.Hostfile = None,
    master_addr: launching.MasterAddr = None,
    master_port: launching.MasterPort = None,
    ssh: launching.Ssh = None,
    export: launching.Export = None,
    dry_run: launching.DryRun = False,
    max_restarts: Annotated[
        int, Option(min=0, help="After a crash or a hang, resume from the last checkpoint this many times.")
    ] = 0,
    min_ranks: Annotated[
        int | None,
        Option(min=1, help="After losing a host of the hostfile, go on only with this many ranks or more."),
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Trace three steps into RUN/profile.")] = False,
) -> None:
    """Train a model. Run the same command again to resume.

    Exit status: 0 finished, 1 failed, 2 a mistake in the input, 75 interrupted and saved.

    Example: megalm train quickstart run.dir=runs/mine data.train=notes.txt parallel.tensor=2 --nproc 2
    """
    started, overrides = job_start_time(), overrides or []
    if profile:
        overrides = ["train.profile_steps=3", *overrides]
    launch = launching.Launch(
        nproc, hostfile, master_addr, master_port, ssh, export, dry_run, max_restarts, min_ranks
    )
    # Load the config before importing torch, so that a typo is reported quickly.
    import_flags = import_files(imports)
    loaded = None if launch.is_rank else config_with_data(config, overrides)

    from megalm.training.run import train, tune_allocator, usable_ranks

    def usable(available: int, per_host: int) -> int:
        return usable_ranks(loaded or config_with_data(config, overrides), available, per_host)

    if loaded is not None and launch.starts_ranks:
        parallel, plan = _check(loaded, launch)
        arguments = ["train", *import_flags, "--", config, *overrides]
        raise Exit(launch.start(arguments, loaded.run.hang_timeout, started, parallel, plan, usable))

    def work(world: "World", set_hang_timeout: "SetHangTimeout") -> int:
        run_config = loaded or config_with_data(config, overrides)
        set_hang_timeout(run_config.run.hang_timeout, run_config.run.dir)
        tune_allocator(run_config, world.device)
        result = train(run_config, world, started=started)
        if world.rank == 0:
            summary = {"status": result.status, "run": run_config.run.dir, "step": result.step}
            for key, value in result.metrics.items():
                if (key.endswith(("loss", "_bpb")) or key.startswith("evals/")) and math.isfinite(value):
                    summary[key] = value
            if result.skipped_steps:
                summary["skipped_steps"] = result.skipped_steps
            print(json.dumps(summary), flush=True)
        return EXIT_INTERRUPTED if result.status == "interrupted" else EXIT_FINISHED

    raise Exit(launch.join(work, usable))


def _check(config: "Config", launch: launching.Launch) -> tuple["ParallelConfig", dict[str, Any]]:
    """Check the run before any rank starts. Returns its layout, and what a dry run prints beside the rank map."""
    from megalm.training.run import check_run
    from megalm.training.run.auto_layout import Devices, choose_layouts, chosen_configs, describe_choice

    devices = Devices.expected(launch.ranks, launch.per_host, are_local=launch.hostfile is None)
    layouts = choose_layouts(config, devices)
    phases = check_run(config, launch.ranks, prepare=not launch.dry_run, layouts=layouts)
    plan = {"auto": describe_choice(config, devices, layouts), "phases": phases}
    _, first = chosen_configs(config, layouts)[0]
    return first.parallel, {name: part for name, part in plan.items() if part}
