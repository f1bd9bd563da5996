"""Searching all the parallel layouts that a config can run on."""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from megalm.config import Config, FsdpConfig, ModelConfig, ParallelConfig, WandbConfig
from megalm.parallel.schedules import SCHEDULES
from megalm.runtime.errors import UserError
from megalm.runtime.formatting import format_size
from megalm.training.run.freezing import check_trained_stages
from megalm.training.run.layout import check_split, fit_layout
from megalm.training.run.planner.estimates import Estimate, estimate_step
from megalm.training.run.planner.hardware import Hardware
from megalm.training.run.planner.job import Job, Layout, Step
from megalm.training.run.planner.memory import peak

_USABLE_MEMORY = 0.9  # The rest is for fragmentation, the kernels and NCCL.
_INTERLEAVES = (1, 2, 4)
_SHARDINGS = ("full", "grad_op", "hybrid", "hybrid_grad_op")
_MAX_MICRO_BATCH_TOKENS = 2**17  # Larger micro-batches gain nothing.


def plan(
    job: Job, devices: int, memory: float, hardware: Hardware, fixed: Collection[str] = ()
) -> list[Estimate]:
    """Return the fastest variant of each layout that fits in `memory` bytes per device, fastest first.

    Variants differ in the micro-batch, recomputation, the pipeline schedule and the form of context parallelism.
    Keys that are `fixed`, such as "parallel.tensor", keep the config's values.
    """
    found, too_large = [], {}
    refusals: list[str] = []
    for variants in _layouts(job, devices, hardware.per_host, fixed, refusals):
        fitting: list[Estimate] = []
        for by_size in variants:
            # The sizes that fit with less recomputation would only be slower with more.
            for layout in by_size[len(fitting) :]:
                sizes = peak(step := Step(job, layout, hardware.gpu_memory))
                if (needed := sum(sizes) / _USABLE_MEMORY) > memory:
                    too_large[needed] = layout
                    break  # Larger micro-batches need more still.
                fitting.append(estimate_step(step, sizes, hardware))
        found += fitting
    if not (found or too_large):
        cause = refusals[0] if refusals else "The given degrees do not divide the devices or the model."
        raise UserError(f"This config cannot be spread over {devices} device(s). {cause}")
    if not found:
        least = min(too_large)
        raise UserError(
            f"No layout fits. The smallest, {too_large[least].parallel.describe(devices)}, needs "
            f"{format_size(round(least))} a device. Use more devices, or shorter sequences."
        )
    fastest: dict[object, Estimate] = {}
    for candidate in sorted(found, key=_cost):
        parallel = candidate.layout.parallel
        degrees = parallel.tensor, parallel.context, parallel.pipeline, parallel.interleave, parallel.expert
        fastest.setdefault((degrees, candidate.layout.sharding), candidate)
    return list(fastest.values())


def _cost(candidate: Estimate) -> tuple[float, bool, float]:
    """Sort by time. Among equally fast layouts, prefer no recomputation, and then less memory."""
    return float(f"{candidate.seconds:.3g}"), bool(candidate.layout.recompute), sum(candidate.memory)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _layouts(
    job: Job, devices: int, per_host: int, fixed: Collection[str], refusals: list[str]
) -> Iterator[list[list[Layout]]]:
    """Yield the variants of each layout: a list per kind of recomputation, in order of micro-batch size."""
    config = job.config

    def choices(key: str, values: Any) -> Any:
        section, _, name = key.partition(".")
        return [getattr(getattr(config, section), name)] if key in fixed else values

    if "parallel.backend" in fixed and config.parallel.backend == "deepspeed":
        raise UserError("The planner knows ddp and fsdp. ZeRO-3 needs about what parallel.backend=fsdp does.")
    if "fsdp.offload" in fixed and config.fsdp.offload:
        raise UserError("The planner has no figures for a host's memory. Remove fsdp.offload.")
    backends = ["fsdp"] if {"fsdp.sharding", "fsdp.shard_size"} & set(fixed) else ["ddp", "fsdp"]
    backends = choices("parallel.backend", backends)
    kept = config.parallel.model_dump(include={"shard_optimizer", "overlap"})
    recomputes = choices("train.recompute", (False, "selective", True))
    for axes, backend in itertools.product(_axes(config, devices, choices), backends):
        parallel = ParallelConfig(**axes, **kept, backend=backend)
        holders = devices // parallel.tensor // parallel.pipeline  # The ranks that train the same tensors.
        if backend == "fsdp" and (holders == 1 or job.has_scalars) and backends != ["fsdp"]:
            continue
        if refusal := _refusal(job, parallel, devices):
            refusals.append(refusal)
            continue
        sizes = _micro_batches(config, -(-config.global_batch * parallel.context // holders), fixed)
        (group,) = choices("fsdp.shard_size", [math.gcd(holders, max(1, per_host // parallel.tensor))])
        # With a shard group of one rank or of all, hybrid sharding only repeats another layout.
        is_redundant = group in (1, holders) and "fsdp.sharding" not in fixed
        for sharding in choices("fsdp.sharding", _SHARDINGS) if backend == "fsdp" else [None]:
            hybrid = (sharding or "").startswith("hybrid")
            if hybrid and (not group or holders % group or is_redundant):
                continue
            shard_size = group if hybrid else holders if sharding else 1
            layout = partial(Layout, devices, parallel, sharding, shard_size)
            yield [[layout(size, recompute) for size in sizes] for recompute in recomputes]


def _micro_batches(config: Config, rows: int, fixed: Collection[str]) -> list[int]:
    """Return the micro-batch sizes to try for a replica's `rows`: the powers of two below that, and `rows` itself."""
    if {"train.micro_batch", "train.micro_tokens"} & set(fixed) and (given := config.micro_batch()):
        return [given]
    sizes = sorted({min(rows, 2**n) for n in range(rows.bit_length() + 1)})
    return [size for size in sizes if size == 1 or size * config.data.seq_len <= _MAX_MICRO_BATCH_TOKENS]


def _axes(config: Config, devices: int, choices: Any) -> Iterator[dict[str, Any]]:
    """Yield each combination of parallel degrees, as arguments of `ParallelConfig`."""
    model = config.model
    heads = [n for n in _divisors(devices) if model.heads % n == 0]
    # These keys ask for a pipeline, if they are fixed at other values than their defaults.
    defaults: dict[str, Any] = {"interleave": [1], "stage_layers": [[]], "schedule": ["1f1b"]}
    wants_stages = any(choices(f"parallel.{key}", values) != values for key, values in defaults.items())
    for tensor, context, pipeline in itertools.product(
        choices("parallel.tensor", heads),
        choices("parallel.context", _divisors(math.gcd(devices, config.data.seq_len))),
        choices("parallel.pipeline", [n for n in _divisors(devices) if n <= model.total_layers]),
    ):
        if devices % (tensor * context * pipeline) or (pipeline == 1 and wants_stages):
            continue
        replicas = devices // (tensor * context * pipeline)
        can_shard_sequence = tensor > 1 and config.data.seq_len % (tensor * context) == 0 and not model.memory
        options: dict[str, Any] = {
            "sequence": [can_shard_sequence],
            "interleave": _INTERLEAVES if pipeline > 1 else [1],
            "stage_layers": [[]],
            "schedule": list(SCHEDULES) if pipeline > 1 else ["1f1b"],
            "context_all_gather": _all_gather_sizes(model, tensor, context),
            "expert": _divisors(math.gcd(model.experts or 1, replicas * context)),
        }
        for values in itertools.product(*(choices(f"parallel.{key}", own) for key, own in options.items())):
            axes = dict(zip(options, values, strict=True))
            if (axes["context_all_gather"] or 1) <= context:
                yield {"tensor": tensor, "context": context, "pipeline": pipeline, **axes}


def _all_gather_sizes(model: ModelConfig, tensor: int, context: int) -> list[int | None]:
    """By default the all-to-all takes a rank for each head. With only one for each KV head, it repeats none."""
    default, without_repeats = (
        context // math.gcd(context, heads // tensor) for heads in (model.heads, model.kv_head_count)
    )
    return [None] if without_repeats <= default else [None, without_repeats]


def _refusal(job: Job, parallel: ParallelConfig, devices: int) -> str | None:
    """Return why `megalm train` would refuse this layout, ignoring compilers and services that this machine lacks."""
    config = job.config.model_copy(
        update={"parallel": parallel, "fsdp": FsdpConfig(), "wandb": WandbConfig()}
    )
    try:
        check_split(config)
        fit_layout(config.replace("train", compile=False, apex=[]), devices)
        if config.model.train_only:
            check_trained_stages(job.model, parallel, job.config.data.seq_len)
    except UserError as error:
        return str(error)
    return None
