"""The model, backend, task and callbacks that a resolved config stands for."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

import mpu
from megalm.checkpoint import CheckpointWriter
from megalm.config import Config, DeepSpeedJson
from megalm.contracts import Backend
from megalm.models import Decoder, compile_blocks, lay_out, outline
from megalm.nn import SelfAttention, Sublayer
from megalm.optim import AdamKernel, build_optimizer, build_schedule
from megalm.parallel import DDPBackend, DeepSpeedBackend, FSDPBackend, Recipe, deepspeed_recompute
from megalm.runtime.extras import import_extra
from megalm.runtime.hardware import peak_flops
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks import TokenTask
from megalm.training import (
    Best,
    Callback,
    Console,
    Controls,
    Evaluate,
    FinalTest,
    Guard,
    Histograms,
    Loop,
    MetricsFile,
    Profile,
    Report,
    Save,
    TensorBoard,
    WeightsAndBiases,
)
from megalm.training.run.changes import run_identity
from megalm.training.run.deploy import Deploy
from megalm.training.run.fast_path import FastPaths, prefers_cudnn
from megalm.training.run.folder import RunFolder
from megalm.training.run.freezing import freeze
from megalm.training.run.frozen_store import FrozenWeights
from megalm.training.run.guides import watch_attention
from megalm.training.run.origin import Origin
from megalm.training.run.setup import Setup
from megalm.training.run.state import run_state

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobOptions:
    """What the caller of `train` adds to the config. `deadline` is a `time.time()`."""

    callbacks: Sequence[Callback]
    deadline: float | None
    console: bool


def build_model(config: Config, device: torch.device) -> Decoder:
    """On the meta device: a backend gives it memory."""
    train = config.train
    recompute = mpu.checkpoint if train.recompute is True else None
    if config.parallel.backend == "deepspeed" and config.deepspeed.recompute:
        recompute = deepspeed_recompute
    keyed = config.is_exact or device.type == "cpu"
    model = outline(
        config.model,
        recompute=recompute,
        recompute_layers=train.recompute_layers,
        keyed_attention_dropout=keyed,
    )
    if "layer_norm" in train.apex:
        fused = import_extra("apex.normalization", "train.apex").FusedLayerNorm
        for name, norm in list(model.named_modules()):
            if isinstance(norm, mpu.LayerNorm):
                model.set_submodule(name, fused(norm.normalized_shape, norm.eps).to("meta"))
    freeze(model)
    watch_attention(model, config)
    lay_out(model, config.parallel)
    for module in model.modules():
        if isinstance(module, Sublayer):
            module.selective = train.recompute == "selective"
            if train.precision == "fp8":
                module.use_fp8()
        if isinstance(module, SelfAttention):
            module.prefers_cudnn = prefers_cudnn(config, device)
    return model


def build_backend(
    config: Config,
    model: Decoder,
    steps: int,
    device: torch.device,
    timers: PhaseTimers,
    fast: FastPaths | None = None,
) -> Backend:
    """Without `fast`, nothing is compiled or captured."""
    if fast is not None and fast.compile.enabled:
        compile_blocks(model, fast.compile, fixed_shapes=config.has_fixed_shapes)
    train, kind = config.train, config.parallel.backend
    adam: AdamKernel = "apex" if "adam" in train.apex else "torch"
    if kind == "deepspeed" and config.offloads and not config.deepspeed.torch_adam:
        adam = "deepspeed_cpu"
    half = train.precision != "fp32" and device.type == "cuda" and not config.offloads
    recipe = Recipe(
        partial(
            build_optimizer, config=config.optim, adam=adam, half=half and torch.cuda.is_bf16_supported(False)
        ),
        partial(build_schedule, config=config.optim, steps=steps),
        train.precision,
        config.fp16,
        train.clip_grad,
    )
    if kind == "fsdp":
        return FSDPBackend(model, model.all_blocks(), config.fsdp, recipe, device, timers)
    if kind == "deepspeed":
        replicas = mpu.get_data_parallel_world_size() // config.parallel.context
        settings = DeepSpeedJson(config).engine_settings(config, replicas)
        return DeepSpeedBackend(model, model.all_blocks(), settings, recipe, device, timers)
    return DDPBackend(
        model,
        recipe,
        device,
        timers,
        blocks=model.all_blocks(),
        last_used=model.embedding.head,
        shard_optimizer=config.shards_optimizer,
        cuda_graphs=fast.cuda_graphs if fast else None,
    )


def build_loop(
    setup: Setup,
    model: Decoder,
    task: TokenTask,
    world: World,
    timers: PhaseTimers,
    folder: RunFolder,
    job: JobOptions,
    origin: Origin | None,
    fast: FastPaths,
) -> Loop:
    config, train = setup.config, setup.config.train
    peak = train.peak_tflops * 1e12 if train.peak_tflops else peak_flops(world.device, train.precision)
    writer = CheckpointWriter(
        folder.checkpoints, world, config.checkpoint, partial(folder.complete_checkpoint, setup), folder.lock
    )
    resumed = origin is not None and origin.kind == "resume"
    settings = config.model_dump(mode="json")
    outputs = [
        *([Console()] if job.console else []),
        MetricsFile(folder.path / "metrics.jsonl", resumed=resumed),
        TensorBoard(folder.path / "tensorboard", resumed=resumed),
    ]
    online = [WeightsAndBiases(folder.path, config.wandb, settings, run_identity(config, setup.corpora))]
    callbacks = [
        Guard(config.guard),
        *(outputs if world.rank == 0 else []),
        Report(train.log_every, peak * world.size / model.flops_per_token(task.typical_length)),
        Controls(folder.path, job.deadline, folder.lock),
        Evaluate(train.eval_every),
        *([Best(config.checkpoint, train.patience)] if config.checkpoint.best_by or train.patience else []),
        Histograms(train.histogram_every),
        *([Deploy(config, folder)] if config.checkpoint.deploy and world.rank == 0 else []),
        *job.callbacks,
        *([Profile(folder.path / "profile", train.profile_steps)] if train.profile_steps else []),
        Save(
            writer,
            train.save_every,
            settings,
            partial(run_state, setup, FrozenWeights(model.frozen, config, folder, origin), fast),
            also_every=config.checkpoint.keep_every,
            at_start=config.checkpoint.at_start and not resumed,
        ),
        FinalTest(),
        *(online if world.rank == 0 and config.wandb.project else []),
    ]
    backend = build_backend(config, model, setup.steps, world.device, timers, fast)
    skipped = set(train.skip_steps)
    return Loop(task, backend, world, timers, setup.steps, callbacks, train.stop_at, skipped, fast.in_use())


def introduce(setup: Setup, model: Decoder, task: TokenTask, world: World, fast: FastPaths) -> None:
    config = setup.config
    _log.info(
        "%s with %s parameters, %s, on %d %s rank(s): %s, %s.",
        config.model.arch,
        f"{model.parameter_count:,}",
        config.train.precision,
        world.size,
        world.device.type,
        config.parallel.describe(world.size),
        config.parallel.backend,
    )
    if model.frozen:
        trained = sum(math.prod(shape) for name, shape in model.shapes.items() if name not in model.frozen)
        _log.info("%s of them are trained.", f"{trained:,}")
    for line in task.describe(setup.steps):
        _log.info("%s", line)
    if fast.in_use():
        _log.info("Running with %s.", ", ".join(path.name for path in fast.in_use()))
    if not model.keyed_attention_dropout and config.model.attention_rate:
        _log.info(
            "The fused kernel's attention dropout depends on the layout. train.exact=true removes that."
        )
