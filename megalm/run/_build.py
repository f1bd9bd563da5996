"""The model, backend, task and callbacks that a resolved config stands for."""

import logging
import os
from collections.abc import Sequence
from functools import partial

import torch

import mpu
from megalm.backends import DDPBackend
from megalm.checkpoint import CheckpointWriter
from megalm.config import Config
from megalm.engine import (
    Callback,
    Console,
    Controls,
    Evaluate,
    Guard,
    Loop,
    MetricsFile,
    Report,
    Save,
    TensorBoard,
)
from megalm.errors import UserError
from megalm.hardware import peak_flops
from megalm.models import Decoder
from megalm.optim import build_optimizer, build_schedule
from megalm.run._folder import RunFolder
from megalm.run._setup import Setup
from megalm.run._state import run_state
from megalm.tasks import CausalLMTask
from megalm.timers import PhaseTimers
from megalm.world import World

_log = logging.getLogger(__name__)


def build_model(config: Config, device: torch.device, *, initialize: bool = True) -> Decoder:
    train = config.train
    if device.type == "cuda" and train.precision == "bf16" and not torch.cuda.is_bf16_supported(False):
        raise UserError(f"The {torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp16.")
    if device.type == "cuda" and train.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    model = Decoder.build(
        config.model,
        config.run.seed if initialize else None,
        device,
        recompute=train.recompute,
        keyed_attention_dropout=train.exact or device.type == "cpu",
    )
    if train.compile:
        for block in model.blocks:
            block.compile()
    return model


def build_backend(config: Config, model: Decoder, steps: int, timers: PhaseTimers) -> DDPBackend:
    optimizer = build_optimizer(model, config.optim)
    schedule = build_schedule(optimizer, config.optim, steps)
    train = config.train
    return DDPBackend(
        model,
        optimizer,
        schedule,
        timers,
        precision=train.precision,
        fp16=config.fp16,
        clip_grad=train.clip_grad,
    )


def build_loop(
    setup: Setup,
    model: Decoder,
    task: CausalLMTask,
    world: World,
    folder: RunFolder,
    extra_callbacks: Sequence[Callback],
    deadline: float | None,
) -> Loop:
    config, train = setup.config, setup.config.train
    timers = PhaseTimers(world.device)
    peak = train.peak_tflops * 1e12 if train.peak_tflops else peak_flops(world.device, train.precision)
    writer = CheckpointWriter(
        folder.checkpoints, world, config.checkpoint, partial(folder.complete_checkpoint, setup)
    )
    outputs = [
        Console(),
        MetricsFile(folder.path / "metrics.jsonl"),
        TensorBoard(folder.path / "tensorboard"),
    ]
    callbacks = [
        Guard(config.guard),
        *(outputs if world.rank == 0 else []),
        Report(train.log_every, peak * world.size / model.flops_per_token(config.data.seq_len)),
        Controls(folder.path, deadline),
        Evaluate(train.eval_every),
        *extra_callbacks,
        Save(writer, train.save_every, config.model_dump(mode="json"), partial(run_state, setup)),
    ]
    backend = build_backend(config, model, setup.steps, timers)
    return Loop(task, backend, world, timers, setup.steps, callbacks, train.stop_at, set(train.skip_steps))


def introduce(setup: Setup, model: Decoder, task: CausalLMTask, world: World) -> None:
    config = setup.config
    _log.info(
        "%s with %s parameters, %s, on %d %s rank(s): tensor %d x data %d. %s steps of %d x %d tokens.",
        config.model.arch,
        f"{model.parameter_count():,}",
        config.train.precision,
        world.size,
        world.device.type,
        mpu.get_model_parallel_world_size(),
        mpu.get_data_parallel_world_size(),
        f"{setup.steps:,}",
        config.global_batch,
        config.data.seq_len,
    )
    for name, epochs in task.epochs(setup.steps).items():
        _log.info(
            "%s: %s samples, read %.3g times by the end.", name, f"{len(setup.corpora.train[name]):,}", epochs
        )
    if not model.blocks[0].attention.keyed_dropout and config.model.attention_rate:  # type: ignore[union-attr]
        _log.info(
            "The fused kernel's attention dropout depends on the layout. train.exact=true removes that."
        )
