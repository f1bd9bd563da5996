import json
import re
import shlex
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from megalm.cli.config_options import ConfigFile, Overrides
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from megalm.config import Config
    from megalm.tools.plan import Estimate

_GIB = 2**30
_UNITS = {"gib": _GIB, "g": _GIB, "gb": 1e9, "mib": 2**20, "mb": 1e6, "tib": 2**40, "tb": 1e12}
_H100_TFLOPS = {"half": 989.0, "tf32": 495.0, "fp32": 67.0}


def command(
    config: ConfigFile,
    devices: Annotated[int, Option(min=1, max=2**20, help="How many GPUs the job has.")],
    memory: Annotated[str, Option(metavar="SIZE", help="Of each, such as 80GiB.")],
    overrides: Overrides = None,
    per_host: Annotated[int, Option(min=1, help="GPUs on one host.")] = 8,
    tflops: Annotated[
        float | None, Option(help="A GPU's rated TFLOP/s. By default an H100's in the run's precision.")
    ] = None,
    memory_speed: Annotated[float, Option(help="Of a GPU's memory, in GB/s.")] = 3350,
    link: Annotated[float, Option(help="From a GPU to others on its host, in GB/s.")] = 450,
    network: Annotated[float, Option(help="From a GPU to other hosts, in GB/s.")] = 50,
    top: Annotated[int, Option(min=1, help="How many layouts to show.")] = 10,
    as_json: Annotated[bool, Option("--json", help="Print them as JSON, in bytes and seconds.")] = False,
) -> None:
    """Rank the layouts that fit, by estimates of their memory, traffic and step time. It needs no GPU.

    A key of the layout that is given here, such as parallel.tensor=8, is kept.

    Example: megalm plan llama_7b model.vocab_size=32000 --devices 64 --memory 80GiB
    """
    from megalm.config import load_config, overridden_keys

    size = _bytes(memory)
    for name, rate in {
        "tflops": tflops,
        "memory-speed": memory_speed,
        "link": link,
        "network": network,
    }.items():
        if rate is not None and not 0 < rate < float("inf"):
            raise UserError(f"--{name} is {rate:g}, and must be a number above 0.")
    loaded = load_config(config, overrides or ())

    from megalm.tools.plan import Hardware, Job, plan
    from megalm.training.run import with_whole_shape

    job, train = Job(with_whole_shape(loaded)), loaded.train
    precision = "bf16" if train.precision == "auto" else train.precision
    rated = _H100_TFLOPS["half" if precision != "fp32" else "tf32" if train.tf32 else "fp32"]
    hardware = Hardware(
        tflops or train.peak_tflops or rated, memory_speed, link, network, per_host, int(size)
    )
    found = plan(job, devices, size, hardware, overridden_keys(overrides or ()))
    if as_json:
        print(json.dumps([_facts(own, loaded, overrides or ()) for own in found[:top]], indent=2))
        return
    print(
        f"{job.model.parameter_count:,} parameters, a vocabulary of {job.config.model.vocab_size:,}, and "
        f"{loaded.global_batch:,} x {loaded.data.seq_len:,} tokens a step in {precision}.\n"
        f"{devices:,} device(s), {per_host} a host, with {memory} and {hardware.tflops:g} TFLOP/s. In GB/s: memory "
        f"{memory_speed:g}, link {link:g}, network {network:g}.\n"
        f"{len(found):,} layout(s) fit. Sizes are GiB on the rank that has the most. Times are estimates.\n"
    )
    rows = [_row(own, loaded) for own in found[:top]]
    table = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("\n".join("  ".join(map(str.rjust, line, widths)) for line in table))
    print(
        f"\nOverrides for the first:\n{shlex.join(_overrides(found[0], loaded, overrides or ())) or 'None are needed.'}"
    )


def _bytes(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise UserError(f"--memory is {text!r}. Give a size with its unit, such as 80GiB.")
    return float(match[1]) * _UNITS[match[2]]


def _overrides(own: "Estimate", config: "Config", given: Sequence[str] = ()) -> list[str]:
    """Those that were `given`, and one for each key that is not as the layout needs it."""
    keys = {
        key: value for key, value in own.layout.settings(config).items() if value != attrgetter(key)(config)
    }
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in keys.items()}
    return [*given, *(f"{key}={text}" for key, text in texts.items())]


def _facts(own: "Estimate", config: "Config", given: Sequence[str]) -> dict[str, Any]:
    sizes = {
        kind: {name: round(size) for name, size in getattr(own, kind)._asdict().items()}
        for kind in ("memory", "traffic")
    }
    times = {"bubble": own.bubble, "seconds": own.seconds, "utilization": own.utilization}
    return {
        "layout": own.layout.settings(config),
        "overrides": _overrides(own, config, given),
        **sizes,
        **times,
    }


def _row(own: "Estimate", config: "Config") -> dict[str, object]:
    layout, parallel = own.layout, own.layout.parallel
    sizes = dict(zip(("Weights", "Grads", "Optim", "Activ", "Buffers"), own.memory, strict=True))
    return {
        "Tensor": parallel.tensor,
        "Pipe": f"{parallel.pipeline}" + f"x{parallel.interleave}" * (parallel.interleave > 1),
        "Context": parallel.context,
        "Data": f"{layout.replicas}" + f" (expert {parallel.expert})" * (parallel.expert > 1),
        "Sharding": layout.sharding
        or ("optimizer" if config.shards_optimizer and layout.holders > 1 else "none"),
        "Micro": layout.micro_batch,
        "Recompute": {True: "full", False: "none"}.get(layout.recompute, layout.recompute),  # type: ignore[arg-type]
        **{
            name: f"{size / _GIB:.1f}"
            for name, size in (sizes | {"Peak": sum(own.memory), "Sent": sum(own.traffic)}).items()
        },
        "Bubble": f"{own.bubble:.0%}",
        "Step s": f"{own.seconds:.3g}",
        "MFU": f"{own.utilization:.0%}",
    }
