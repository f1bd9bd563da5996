"""Which optional fast paths a job uses: compiled blocks, CUDA graphs and fused kernels."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import mpu
from megalm.config import Config
from megalm.models import Decoder
from megalm.nn.attention_kernels import CUDNN_ATTENTION, FLASH_BY_DOCUMENT, cudnn_is_fastest
from megalm.nn.delta_rule import FLA_KERNELS, has_fla
from megalm.nn.moe import experts_wait_for_host
from megalm.nn.score_kernels import FLEX_ATTENTION
from megalm.runtime import cuda_graphs
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import rated_flops, working_dtype
from megalm.runtime.software import describe_software
from megalm.runtime.world import World
from megalm.tasks import default_micro_batch
from megalm.training.run.limits import limits
from megalm.training.run.origin import Origin
from mpu.collective_matmuls import all_reduce_pieces

# Compiling takes about a minute and saves about a fifth of the time, so a shorter run would not gain.
_SHORTEST_SECONDS = 300
_LAUNCH_SECONDS_PER_BLOCK = 1e-3  # The host's time to launch one eager block's forward and backward pass.
_USUAL_UTILISATION = 0.4
_UNRATED_FLOPS = 1e14
_SMALLEST_PIECE = 1024  # In tokens. A matmul with fewer would leave much of a GPU idle.
_LONGEST_MASK = 2**14  # Beyond it, the reference's dense mask of the documents might not fit in memory.


@dataclass(frozen=True)
class FastPaths:
    """A job's switches. `kernels` are those that its self-check can compare with their references."""

    compile: mpu.FastPath
    cuda_graphs: mpu.FastPath
    kernels: list[mpu.FastPath]
    setting: dict[str, Any]  # The devices and the layout for which they were chosen.
    exact: bool

    def in_use(self) -> list[mpu.FastPath]:
        """The enabled paths, from the innermost kernel to the CUDA graph around it all."""
        return [path for path in (*self.kernels, self.compile, self.cuda_graphs) if path.enabled]

    def state_dict(self) -> dict[str, Any]:
        """What a resume starts from. It tries a dropped part again, unless it must repeat the run bit for bit."""
        paths = {"compile": self.compile, "cuda_graphs": self.cuda_graphs}
        return self.setting | {
            name: path.enabled or (path.error is not None and not self.exact) for name, path in paths.items()
        }


def describe_setting(config: Config, paths: FastPaths, device: torch.device) -> dict[str, Any]:
    """What decides how a job rounds. A CUDA graph does not, since it launches the same kernels."""
    train, cpu = (
        config.train,
        f"{torch.backends.cpu.get_cpu_capability()} CPU, {torch.get_num_threads()} thread(s)",
    )
    uses_tf32 = train.precision == "fp32" and train.tf32 and has_gpu_kernels(device)
    return paths.setting | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "precision": "tf32" if uses_tf32 else train.precision,
        "deterministic": config.is_exact or not has_gpu_kernels(device),
        "micro_batch": [train.micro_batch, train.micro_tokens],
        "fast_paths": [path.name for path in paths.in_use() if path is not paths.cuda_graphs],
        "software": describe_software(),
    }


def has_gpu_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_fast_paths(
    config: Config, model: Decoder, steps: int, world: World, origin: Origin | None
) -> FastPaths:
    """Settle `train.compile` and `train.cuda_graphs`. All ranks get rank 0's choice.

    A resume on the same layout keeps what `auto` chose before, because compiled kernels round differently.
    """
    train, on_gpu = config.train, has_gpu_kernels(world.device)
    setting = {"on_gpu": on_gpu, "ranks": world.size, "parallel": config.parallel.model_dump(mode="json")}
    chosen = world.first(lambda: _automatic_choice(config, model, steps, world))
    if origin is not None and origin.kind == "resume" and origin.checkpoint and origin.config:
        stored = origin.checkpoint.manifest.state.get("fast_path")
        if stored is None:  # A run from before there was a choice.
            chosen = {"compile": origin.config.train.compile is True, "cuda_graphs": False}
        elif all(stored.get(key) == value for key, value in setting.items()):
            chosen = stored
    compiles = chosen["compile"] and not _uses_zero_3(config) if train.compile == "auto" else train.compile
    captures = chosen["cuda_graphs"] if train.cuda_graphs == "auto" else train.cuda_graphs
    captures = captures and cuda_graphs.can_capture(world.device) and not why_not_captured(config)
    captures = captures and not experts_wait_for_host(
        config.model, world.device, working_dtype(train.precision)
    )
    return FastPaths(
        mpu.FastPath("torch.compile", compiles),
        mpu.FastPath("CUDA graphs", captures),
        _kernels(config, world.device) if on_gpu and not config.model.is_wrapped else [],
        setting,
        config.is_exact,
    )


def _uses_zero_3(config: Config) -> bool:
    return config.parallel.backend == "deepspeed" and config.parallel.zero == 3


def _automatic_choice(config: Config, model: Decoder, steps: int, world: World) -> dict[str, bool]:
    if not has_gpu_kernels(world.device) or config.model.is_wrapped:
        return {"compile": False, "cuda_graphs": False}
    parallel, layers = config.parallel, config.model.total_layers
    replicas = world.size // parallel.replica_size
    rows = config.micro_batch() or default_micro_batch(config.global_batch, replicas, parallel.pipeline)
    micro_batches = math.ceil(config.global_batch / (replicas * rows))
    flops = model.flops_per_token(config.data.seq_len) * config.data.seq_len * config.global_batch
    computing = flops / world.size / (_USUAL_UTILISATION * (rated_flops(world.device) or _UNRATED_FLOPS))
    launching = micro_batches * layers / parallel.pipeline * _LAUNCH_SECONDS_PER_BLOCK
    is_long = steps * max(computing, launching) >= _SHORTEST_SECONDS
    # With several replicas, a graph gives up overlapping their collectives. That pays only if launches are the limit.
    gains = parallel.replica_size == 1 and (replicas == 1 or launching > computing)
    # A pipeline has several micro-batches in flight, and a new graph in between would upset their recomputation.
    compiles = config.has_fixed_shapes or parallel.pipeline == 1 or not config.train.recompute
    return {"compile": is_long and compiles, "cuda_graphs": is_long and gains}


def _kernels(config: Config, device: torch.device) -> list[mpu.FastPath]:
    # An attention kernel that draws its own dropout cannot be compared with another.
    comparable = config.train.precision != "fp32" and not config.model.attention_dropout_p
    by_document, model, dtype = (
        config.data.reset_attention,
        config.model,
        working_dtype(config.train.precision),
    )
    uses_flex = bool(model.attention_sinks or model.attention_softcap) and not model.attention_dropout_p
    in_use = {
        mpu.FUSED_ACCUMULATION: True,
        mpu.OVERLAPPED_COLLECTIVES: job_overlaps_collectives(config, device),
        mpu.FUSED_LOSS: mpu.runs_triton(device),
        mpu.GROUPED_MATMUL: bool(model.experts) and not experts_wait_for_host(model, device, dtype),
        FLEX_ATTENTION: uses_flex and mpu.runs_triton(device) and config.data.seq_len <= _LONGEST_MASK,
        FLA_KERNELS: model.linear_attention and has_fla(device, dtype),
        CUDNN_ATTENTION: comparable and not by_document and prefers_cudnn(config, device),
        FLASH_BY_DOCUMENT: comparable and by_document and config.data.seq_len <= _LONGEST_MASK,
    }
    for kernel in in_use:  # An earlier job in this process may have left it off.
        kernel.enabled = True
    return [kernel for kernel, used in in_use.items() if used]


def overlaps_collectives(config: Config, micro_batch: int, on_gpu: bool) -> bool:
    """Settle `parallel.overlap`. On a CPU the collectives need the same cores as the matmuls, so nothing is gained."""
    parallel = config.parallel
    if parallel.tensor == 1 or parallel.overlap != "auto":
        return parallel.tensor > 1 and parallel.overlap is True
    pieces = parallel.tensor if parallel.sequence else all_reduce_pieces(parallel.tensor)
    return on_gpu and micro_batch * config.data.seq_len // (parallel.context * pieces) >= _SMALLEST_PIECE


def job_overlaps_collectives(config: Config, device: torch.device) -> bool:
    """The same within a job, whose process groups exist."""
    replicas = mpu.get_data_parallel_world_size() // mpu.get_context_parallel_world_size()
    share = default_micro_batch(config.global_batch, replicas, config.parallel.pipeline)
    return overlaps_collectives(config, config.micro_batch() or share, has_gpu_kernels(device))


def prefers_cudnn(config: Config, device: torch.device) -> bool:
    """cuDNN's attention has no deterministic backward pass, and plans anew for each shape."""
    return cudnn_is_fastest(device) and config.has_fixed_shapes and not config.is_exact


def why_not_captured(config: Config) -> str | None:
    """The reason why a micro-batch of this config cannot be captured as a CUDA graph, or None if it can."""
    parallel, train = config.parallel, config.train
    obstacles = {
        f"parallel.backend={parallel.backend}, which moves weights in hooks": parallel.backend != "ddp",
        "parallel.pipeline, whose forward and backward passes interleave": parallel.pipeline > 1,
        "parallel.expert, whose ranks agree on sizes on the host": parallel.expert > 1,
        "experts in fp32 or fp16, whose grouped matmul reads its sizes on the host": (
            bool(config.model.experts or config.model.adaptor_experts) and train.precision in ("fp32", "fp16")
        ),
        "batches whose shape varies": not config.has_fixed_shapes,
        "train.recompute, which saves the state of the random generators": bool(train.recompute),
        "attention dropout on tensor ranks without train.exact, which switches between random generators": (
            parallel.tensor > 1 and bool(config.model.attention_dropout_p) and not config.is_exact
        ),
    }
    obstacles |= {
        f"{key}: {reason}": True for setting, key, reason in limits(config) if setting == "train.cuda_graphs"
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def choose_precision(config: Config, origin: Origin | None, device: torch.device) -> Config:
    """Settle `train.precision: auto`. A run that goes on from a checkpoint keeps the precision that it had."""
    if config.train.precision != "auto":
        return config
    if origin is not None and origin.config is not None:
        return config.replace("train", precision=origin.config.train.precision)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return config.replace("train", precision="bf16" if has_bf16 else "fp32")


@contextmanager
def gpu_settings(config: Config, device: torch.device) -> Iterator[None]:
    """Check that the GPU has the run's precision, and set torch's global switches for the length of the job."""
    if device.type != "cuda":
        yield
        return
    precision, name = config.train.precision, torch.cuda.get_device_name(device)
    if precision == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"The {name} has no fp8 matmuls. Set train.precision=bf16.")
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UserError(f"The {name} has no bf16. Set train.precision=fp16.")
    torch.backends.cuda.matmul.allow_tf32 = config.train.tf32
    turns_on = config.is_exact and not torch.are_deterministic_algorithms_enabled()
    if turns_on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if turns_on:
            torch.use_deterministic_algorithms(False)
