"""Trying every layout that a config can run on."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from megalm.config import Config, FsdpConfig, ParallelConfig, WandbConfig
from megalm.runtime.errors import UserError
from megalm.tools.plan.estimates import Estimate, Hardware, estimate
from megalm.tools.plan.job import Job, Layout, Step
from megalm.tools.plan.memory import peak
from megalm.training.run import check_split, check_trained_stages, fit_layout

_USABLE = 0.9  # The rest is for the allocator's gaps, the kernels and NCCL.
_INTERLEAVES = (1, 2, 4)
_SHARDINGS = ("full", "grad_op", "hybrid", "hybrid_grad_op")
_LARGEST_PASS = 2**17  # In tokens. Beyond it nothing is gained.


def plan(
    job: Job, devices: int, memory: float, hardware: Hardware, fixed: Collection[str] = ()
) -> list[Estimate]:
    """The fastest way to run each layout in `memory` bytes a device, fastest first.

    Keys that are `fixed`, such as "parallel.tensor", keep the config's values.
    """
    found, needs = [], {}
    refusals: list[str] = []
    for variants in _layouts(job, devices, hardware.per_host, fixed, refusals):
        fitting = []
        for by_size in variants:
            for layout in by_size:
                if (needed := sum(peak(Step(job, layout, hardware.gpu_memory))) / _USABLE) > memory:
                    needs[needed] = layout
                    break  # Larger micro-batches need more still.
                fitting.append(estimate(job, layout, hardware))
        found += sorted(fitting, key=_cost)[:1]
    if not (found or needs):
        cause = (
            refusals[0]
            if refusals
            else "The given sizes of the layout do not divide the devices, or the model."
        )
        raise UserError(f"This config cannot be spread over {devices} device(s). {cause}")
    if not found:
        raise UserError(
            f"No layout fits. The smallest, {needs[min(needs)].parallel.describe(devices)}, needs "
            f"{min(needs) / 2**30:,.1f} GiB a device. Use more devices, or shorter sequences."
        )
    return sorted(found, key=_cost)


def _cost(own: Estimate) -> tuple[float, bool, float]:
    """Of equally fast ones, that which recomputes nothing, and then the smallest."""
    return float(f"{own.seconds:.3g}"), bool(own.layout.recompute), sum(own.memory)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _layouts(
    job: Job, devices: int, per_host: int, fixed: Collection[str], refusals: list[str]
) -> Iterator[list[list[Layout]]]:
    """For each way to split the model and its state, and each kind of recomputation, the micro-batches by size."""
    config = job.config

    def choices(key: str, values: Any) -> Any:
        section, _, name = key.partition(".")
        return [getattr(getattr(config, section), name)] if key in fixed else values

    if "parallel.backend" in fixed and config.parallel.backend == "deepspeed":
        raise UserError("The planner knows ddp and fsdp. ZeRO-3 needs about what parallel.backend=fsdp does.")
    if "fsdp.offload" in fixed and config.fsdp.offload:
        raise UserError("The planner has no figures for a host's memory. Remove fsdp.offload.")
    backends = ["fsdp"] if {"fsdp.sharding", "fsdp.shard_size"} & set(fixed) else ["ddp", "fsdp"]
    for axes in _axes(config, devices, choices):
        for backend in choices("parallel.backend", backends):
            parallel = ParallelConfig(
                **axes, backend=backend, shard_optimizer=config.parallel.shard_optimizer
            )
            holders = devices // parallel.tensor // parallel.pipeline
            if backend == "fsdp" and holders == 1 and choices("parallel.backend", backends) != ["fsdp"]:
                continue
            if refusal := _refusal(job, parallel, devices):
                refusals.append(refusal)
                continue
            rows = -(-config.global_batch * parallel.context // holders)
            sizes = {min(rows, 2**n) for n in range(rows.bit_length() + 1)}
            sizes = {size for size in sizes if size == 1 or size * config.data.seq_len <= _LARGEST_PASS}
            if {"train.micro_batch", "train.micro_tokens"} & set(fixed) and (given := config.micro_batch()):
                sizes = {given}
            (group,) = choices("fsdp.shard_size", [math.gcd(holders, max(1, per_host // parallel.tensor))])
            for sharding in choices("fsdp.sharding", _SHARDINGS) if backend == "fsdp" else [None]:
                hybrid = (sharding or "").startswith("hybrid")
                if hybrid and (
                    not group or holders % group or (group in (1, holders) and "fsdp.sharding" not in fixed)
                ):
                    continue
                shard_size = group if hybrid else holders if sharding else 1
                yield [
                    [
                        Layout(devices, parallel, sharding, shard_size, size, recompute)
                        for size in sorted(sizes)
                    ]
                    for recompute in choices("train.recompute", (False, "selective", True))
                ]


def _axes(config: Config, devices: int, choices: Any) -> Iterator[dict[str, Any]]:
    model = config.model
    heads = [n for n in _divisors(devices) if model.heads % n == 0]
    wants_stages = choices("parallel.interleave", [1]) != [1] or any(choices("parallel.stage_layers", [[]]))
    for tensor, context, pipeline in itertools.product(
        choices("parallel.tensor", heads),
        choices("parallel.context", heads),
        choices("parallel.pipeline", [n for n in _divisors(devices) if n <= model.total_layers]),
    ):
        if devices % (tensor * context * pipeline) or (pipeline == 1 and wants_stages):
            continue
        splits = tensor > 1 and config.data.seq_len % (tensor * context) == 0 and not model.memory
        for sequence, interleave, layers, expert in itertools.product(
            choices("parallel.sequence", [splits]),
            choices("parallel.interleave", _INTERLEAVES if pipeline > 1 else [1]),
            choices("parallel.stage_layers", [[]]),
            choices("parallel.expert", _divisors(model.experts or 1)),
        ):
            sizes = {"tensor": tensor, "context": context, "pipeline": pipeline, "expert": expert}
            yield {**sizes, "sequence": sequence, "interleave": interleave, "stage_layers": layers}


def _refusal(job: Job, parallel: ParallelConfig, devices: int) -> str | None:
    """That of `megalm train`, unless it is of a compiler or a service that this machine lacks."""
    config = job.config.model_copy(
        update={"parallel": parallel, "fsdp": FsdpConfig(), "wandb": WandbConfig()}
    )
    try:
        check_split(config)
        fit_layout(config.replace("train", compile=False, apex=[]), devices)
        if config.model.train_only:
            check_trained_stages(job.model, parallel)
    except UserError as error:
        return str(error)
    return None
