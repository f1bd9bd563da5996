import json
import math
import re
import shlex
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from megalm.cli.config_options import ConfigFile, Overrides, Phase
from megalm.runtime.errors import UserError
from megalm.runtime.formatting import format_table

if TYPE_CHECKING:
    from megalm.config import Config
    from megalm.training.run.planner import Estimate


def command(
    config: ConfigFile,
    devices: Annotated[int, Option(min=1, max=2**20, help="How many GPUs the job has.")],
    memory: Annotated[str, Option(metavar="SIZE", help="Memory per GPU, such as 80GiB.")],
    overrides: Overrides = None,
    phase: Phase = None,
    per_host: Annotated[int, Option(min=1, help="GPUs per host.")] = 8,
    tflops: Annotated[
        float | None, Option(help="A GPU's rated TFLOP/s. By default an H100's in the run's precision.")
    ] = None,
    memory_speed: Annotated[float, Option(help="A GPU's memory bandwidth, in GB/s.")] = 3350,
    link: Annotated[float, Option(help="A GPU's bandwidth within its host (NVLink), in GB/s.")] = 450,
    network: Annotated[float, Option(help="A GPU's bandwidth to other hosts, in GB/s.")] = 50,
    top: Annotated[int, Option(min=1, help="How many layouts to show.")] = 10,
    as_json: Annotated[bool, Option("--json", help="Print JSON, in bytes and seconds.")] = False,
) -> None:
    """Rank the layouts that fit, by estimates of their memory, traffic and step time. It needs no GPU.

    A layout key that is given on the command line, such as parallel.tensor=8, stays fixed in the search. With
    parallel: auto, so do those in the config.

    Example: megalm plan llama_7b model.vocab_size=32000 --devices 64 --memory 80GiB
    """
    from megalm.config import load_config, overridden_keys

    size, overrides = _parse_memory(memory), overrides or []
    rates = {"--tflops": tflops, "--memory-speed": memory_speed, "--link": link, "--network": network}
    for flag, rate in rates.items():
        if rate is not None and not 0 < rate < math.inf:
            raise UserError(f"{flag} is {rate:g}, and must be a number above 0.")
    loaded = load_config(config, overrides)

    from megalm.training.run import config_of_phase, with_whole_shape

    prefix = f"phases.{phase}." if phase else ""
    fixed = overridden_keys(_as_main_overrides(overrides, loaded, phase))
    loaded = config_of_phase(loaded, phase)
    if loaded.parallel.auto:
        fixed = loaded.stated_layout_keys()
    whole = with_whole_shape(loaded)

    from megalm.training.run.planner import Hardware, Job, gpu_tflops, plan

    job, train = Job(whole), loaded.train
    precision = "bf16" if train.precision == "auto" else train.precision
    hardware = Hardware(tflops or gpu_tflops(train), memory_speed, link, network, per_host, size)
    estimates = plan(job, devices, size, hardware, fixed)
    if as_json:
        print(
            json.dumps(
                [_as_json(estimate, loaded, overrides, prefix) for estimate in estimates[:top]], indent=2
            )
        )
        return
    print(
        f"{job.model.parameter_count:,} parameters, a vocabulary of {job.config.model.vocab_size:,}, and "
        f"{loaded.global_batch:,} x {loaded.data.seq_len:,} tokens a step in {precision}.\n"
        f"{devices:,} device(s), {per_host} a host, with {memory} and {hardware.tflops:g} TFLOP/s. In GB/s: memory "
        f"{memory_speed:g}, link {link:g}, network {network:g}.\n"
        f"{len(estimates):,} layout(s) fit. Sizes are GiB on the rank that has the most. Times are estimates.\n"
    )
    rows = [_table_row(estimate, whole) for estimate in estimates[:top]]
    print(*format_table([list(rows[0]), *(list(row.values()) for row in rows)], justify="right"), sep="\n")
    if (best := _overrides(estimates[0], loaded, overrides, prefix)) != overrides:
        which = "the first, which parallel: auto takes" if loaded.parallel.auto else "the first"
        print(f"\nOverrides for {which}:\n{shlex.join(best)}")
    else:
        sets_layout = any(override.startswith(("parallel", "fsdp", "train")) for override in overrides)
        subject = "With the overrides that you gave, the config" if sets_layout else "The config"
        print(f"\n{subject} already has the first layout. Nothing needs to change.")


def _as_main_overrides(overrides: Sequence[str], config: "Config", phase: str | None) -> list[str]:
    """Write the overrides of the planned phase's sections as those of the main sections."""
    from megalm.config.phases import PHASE_SECTIONS

    if not config.phases:
        return list(overrides)
    prefix = f"phases.{phase or config.phases[0].name}."
    sections = tuple(f"{prefix}{section}" for section in PHASE_SECTIONS)
    return [own.removeprefix(prefix) if own.startswith(sections) else own for own in overrides]


def _parse_memory(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    # pydantic alone would accept a bare number, ignore trailing text, and read "80G" as GB rather than GiB.
    spelled = re.sub("g$", "gib", text.strip().lower())
    is_valid = re.fullmatch(r"[0-9]+(\.[0-9]+)? *[mgt]i?b", spelled)
    if not is_valid or not (size := TypeAdapter(ByteSize).validate_python(spelled)):
        raise UserError(f"--memory is {text!r}. Give a size with its unit, such as 80GiB.")
    return size


def _overrides(estimate: "Estimate", config: "Config", given: Sequence[str], prefix: str) -> list[str]:
    """Return the `given` overrides, and one more for each key that the layout needs to change."""
    from megalm.config import as_override

    overrides = list(given)
    for key, value in estimate.layout.settings(config).items():
        if value != attrgetter(key)(config):
            overrides.append(as_override(prefix + key, value))
    return overrides


def _as_json(estimate: "Estimate", config: "Config", given: Sequence[str], prefix: str) -> dict[str, Any]:
    return {
        "layout": estimate.layout.settings(config),
        "overrides": _overrides(estimate, config, given, prefix),
        "memory": {name: round(size) for name, size in estimate.memory._asdict().items()},
        "traffic": {name: round(size) for name, size in estimate.traffic._asdict().items()},
        "bubble": estimate.bubble,
        "seconds": estimate.seconds,
        "utilization": estimate.utilization,
    }


def _table_row(estimate: "Estimate", config: "Config") -> dict[str, str]:
    layout, parallel = estimate.layout, estimate.layout.parallel
    shards_optimizer = config.shards_optimizer and layout.holders > 1
    sizes = dict(zip(("Weights", "Grads", "Optim", "Activ", "Buffers"), estimate.memory, strict=True))
    sizes |= {"Peak": sum(estimate.memory), "Sent": sum(estimate.traffic)}
    pipeline = str(parallel.pipeline) + (f"x{parallel.interleave}" if parallel.interleave > 1 else "")
    gathering = parallel.all_gather_ranks(config.model.heads)
    return {
        "Tensor": str(parallel.tensor),
        "Pipe": pipeline + (" ZB" if parallel.schedule == "zero_bubble" else ""),
        "Context": str(parallel.context) + (f" (gather {gathering})" if gathering > 1 else ""),
        "Data": str(layout.replicas) + (f" (expert {parallel.expert})" if parallel.expert > 1 else ""),
        "Sharding": layout.sharding or ("optimizer" if shards_optimizer else "none"),
        "Micro": str(layout.micro_batch),
        "Recompute": "full" if layout.recompute is True else layout.recompute or "none",
        **{name: f"{size / 2**30:.1f}" for name, size in sizes.items()},
        "Bubble": f"{estimate.bubble:.0%}",
        "Step s": f"{estimate.seconds:.3g}",
        "MFU": f"{estimate.utilization:.0%}",
    }
