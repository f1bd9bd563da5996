"""Building the model, the backend and the callbacks that a resolved config describes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

import mpu
from megalm.checkpoint import CheckpointWriter
from megalm.config import Config
from megalm.config.registry import explaining_errors, find_part
from megalm.contracts import Backend
from megalm.convert import describe_export
from megalm.evals import Evaluator
from megalm.models import Decoder, compile_blocks, lay_out, outline
from megalm.models.initial import mup_output_names
from megalm.models.part_checks import check_parts
from megalm.nn import SelfAttention
from megalm.nn.delta_rule import FLA_KERNELS, has_fla
from megalm.nn.linear_attention import GatedDeltaNet
from megalm.optim import build_optimizer, build_schedule
from megalm.optim.groups import WidthScaling
from megalm.parallel import deepspeed_recompute
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra, install_hint
from megalm.runtime.hardware import peak_flops, working_dtype
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks import TokenTask
from megalm.tasks.attention_logits import AttentionLogits
from megalm.tasks.losses import Loss
from megalm.training import (
    Best,
    Callback,
    Console,
    Evals,
    Evaluate,
    FinalTest,
    Histograms,
    Loop,
    MetricsFile,
    Profile,
    Report,
    Save,
    TensorBoard,
    WeightsAndBiases,
)
from megalm.training.builder import BackendSpec, LoopSpec
from megalm.training.callbacks.averaging import WeightAverage
from megalm.training.callbacks.layer_stats import LayerStats
from megalm.training.rank_check import RankCheck, RankHistory, Rehearsal
from megalm.training.run.changes import run_identity
from megalm.training.run.deploy import Deploy
from megalm.training.run.fast_path import FastPaths, job_overlaps_collectives, prefers_cudnn
from megalm.training.run.folder import RunFolder
from megalm.training.run.freezing import freeze
from megalm.training.run.frozen_store import FrozenWeights
from megalm.training.run.origin import Origin
from megalm.training.run.remote import RemoteRun
from megalm.training.run.setup import Setup
from megalm.training.run.state import run_state
from megalm.training.tolerances import gradient_tolerance

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobOptions:
    """What the caller of `train` adds to the config. `deadline` is a `time.time()`.

    All attempts of a job share its `rank_history`.
    """

    callbacks: Sequence[Callback]
    deadline: float | None
    console: bool
    remote: RemoteRun | None = None
    rank_history: RankHistory = field(default_factory=RankHistory)


def build_model(config: Config, device: torch.device, losses: Sequence[Loss] = ()) -> Decoder:
    """This rank's part of the model, on the meta device. A backend gives it memory."""
    train = config.train
    recompute = mpu.checkpoint if train.recompute is True else None
    if config.parallel.backend == "deepspeed" and config.deepspeed.recompute:
        recompute = deepspeed_recompute
    model = outline(
        config.model,
        recompute=recompute,
        recompute_layers=train.recompute_layers,
        keyed_attention_dropout=config.is_exact or device.type == "cpu" or config.model.is_wrapped,
    )
    if "layer_norm" in train.apex:
        fused = import_extra("apex.normalization", "train.apex").FusedLayerNorm
        for name, norm in list(model.named_modules()):
            if type(norm) is mpu.LayerNorm:
                model.set_submodule(name, fused(norm.normalized_shape, norm.eps).to("meta"))
    freeze(model)
    for loss in losses:
        loss.prepare_model(model)
    lay_out(model, config.parallel, config.data.seq_len)
    if job_overlaps_collectives(config, device):
        for module in model.modules():
            if isinstance(module, mpu.ColumnParallelLinear | mpu.RowParallelLinear):
                module.overlap = True
    for _, _, sublayer in model.all_sublayers():
        sublayer.selective_recompute = train.recompute == "selective"
        if train.precision == "fp8":
            sublayer.use_fp8()
        if isinstance(sublayer, SelfAttention):
            sublayer.prefers_cudnn = prefers_cudnn(config, device)
        if isinstance(sublayer, GatedDeltaNet):
            sublayer.is_traceable = not has_fla(device, working_dtype(train.precision))
    return model


def check_model(config: Config, model: Decoder, device: torch.device) -> None:
    """Refuse users' layers that cannot be trained on this layout and backend. Every rank must call it."""
    if not (config.model.has_registered_parts or config.model.is_wrapped):
        return
    backend = config.parallel.backend
    for name, shape in model.shapes.items():
        if backend == "fsdp" and not shape and name not in model.buffer_dtypes:
            raise UserError(f"FSDP cannot shard {name}, which has no axis. Give it the shape [1].")
        if backend == "deepspeed" and name in model.frozen:
            raise UserError(
                f"DeepSpeed cannot leave {name} untrained. Make it a buffer, or use parallel.backend=fsdp."
            )
    if config.model.has_registered_parts:
        check_parts(
            model, device, working_dtype(config.train.precision), by_document=config.data.reset_attention
        )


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
    spec = BackendSpec.of(config, owns_weights=True, shard_optimizer=config.shards_optimizer)
    on_gpu_in_half = config.train.precision != "fp32" and device.type == "cuda" and not config.offloads
    half = on_gpu_in_half and torch.cuda.is_bf16_supported(including_emulation=False)
    width = WidthScaling(config.model.width_ratio, mup_output_names(config.model, model.shapes))
    return spec.build(
        model,
        model.all_blocks(),
        partial(build_optimizer, config=config.optim, adam=spec.adam, half=half, width=width),
        partial(build_schedule, config=config.optim, steps=steps),
        device,
        timers,
        last_used=model.embedding.head,
        cuda_graphs=fast.cuda_graphs if fast else None,
    )


def build_loop(
    setup: Setup,
    backend: Backend,
    model: Decoder,
    task: TokenTask,
    world: World,
    timers: PhaseTimers,
    folder: RunFolder,
    job: JobOptions,
    origin: Origin | None,
    fast: FastPaths,
) -> Loop:
    config, train, keeping = setup.config, setup.config.train, setup.config.checkpoint
    peak = train.peak_tflops * 1e12 if train.peak_tflops else peak_flops(world.device, train.precision)
    resumed = origin is not None and origin.kind == "resume"
    settings = config.model_dump(mode="json")
    writer = CheckpointWriter(
        folder.checkpoints,
        world,
        keeping,
        partial(folder.complete_checkpoint, setup),
        folder.lock,
        folder.disks,
    )
    if job.remote is not None:
        writer.upload = job.remote.after_commit
    state = partial(run_state, setup, model, FrozenWeights(model.frozen, config, folder, origin), fast)
    average = train.ema_decay and WeightAverage(backend, train.ema_decay, model.frozen, train.eval_every)
    probe = next((loss for loss in task.objective.losses if isinstance(loss, AttentionLogits)), None)
    wandb, segment = None, setup.segment
    if config.wandb.project and world.rank == 0:
        wandb = WeightsAndBiases(folder.path, config.wandb, settings, run_identity(config, setup.corpora))
    evaluator = build_evaluator(setup, world)
    spec = LoopSpec(
        setup.steps,
        guard=config.guard,
        console=Console() if job.console else None,
        trackers=[
            MetricsFile(folder.path / "metrics.jsonl", resumed=resumed),
            TensorBoard(folder.path / "tensorboard", resumed=resumed),
        ],
        report=Report(
            train.log_every,
            peak * world.size / model.flops_per_token(task.typical_length),
            segment.phase if segment else None,
        ),
        folder=folder.path,
        lock=folder.lock,
        deadline=job.deadline,
        validation=Evaluate(train.eval_every),
        average=average or None,
        evals=Evals(config.evals.every, evaluator.scores) if evaluator else None,
        best=Best(keeping, train.patience) if keeping.best_by or train.patience else None,
        callbacks=[
            Histograms(train.histogram_every),
            LayerStats(train.layer_stats_every, probe) if train.layer_stats_every and probe else None,
            Deploy(config, folder, world) if keeping.deploy and world.rank == 0 else None,
            *world.each(lambda: _registered_callbacks(config)),
            *job.callbacks,
            job.remote,
            Profile(folder.path / "profile", train.profile_steps) if train.profile_steps else None,
            _rank_check(config, model, fast, job) if config.guard.check_every and world.size > 1 else None,
        ],
        save=Save(
            writer,
            train.save_every,
            settings,
            state,
            also_every=keeping.keep_every,
            at_start=keeping.at_start and not resumed,
        ),
        after_save=[FinalTest(), wandb],
        stop_at=setup.stop_at,
        phase_end=segment.stop if segment and segment.ends_phase else None,
        skip_steps=set(train.skip_steps),
        fast_paths=fast.in_use(),
    )
    return spec.build(task, backend, world, timers)


def _rank_check(config: Config, model: Decoder, fast: FastPaths, job: JobOptions) -> RankCheck:
    tolerance = gradient_tolerance(config, routes_tokens=model.routes_tokens)
    rehearsal = Rehearsal(model, tolerance, watches_blocks=not fast.cuda_graphs.enabled)
    dtype = working_dtype(config.train.precision)
    return RankCheck(config.guard.check_every, rehearsal, dtype, job.rank_history)


def build_evaluator(setup: Setup, world: World) -> Evaluator | None:
    """Load and check the tasks of `evals`, if there are any. Every rank must call it."""
    config = setup.config
    return Evaluator(config, setup.corpora.tokenizer, setup.usage, world) if config.evals.tasks else None


def _registered_callbacks(config: Config) -> list[Callback]:
    callbacks = []
    for name, options in config.run.callbacks.items():
        factory = find_part("callback", name, "run.callbacks").bind(options, f"run.callbacks.{name}")
        with explaining_errors(factory, "cannot be built"):
            callbacks.append(factory())
        if not isinstance(callbacks[-1], Callback):
            raise UserError(f"The callback {name} must be a subclass of megalm.Callback.")
    return callbacks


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
        trained = model.parameter_count - sum(math.prod(model.shapes[name]) for name in model.frozen)
        _log.info("%s of them are trained.", f"{trained:,}")
    _log.info("%s", describe_export(config.model))
    for line in [] if setup.segment else task.describe(setup.steps):  # Phases have a table of their own.
        _log.info("%s", line)
    if fast.in_use():
        _log.info("Running with %s.", ", ".join(path.name for path in fast.in_use()))
    is_half = config.train.precision != "fp32"
    if (
        config.model.linear_attention
        and world.device.type == "cuda"
        and is_half
        and FLA_KERNELS not in fast.kernels
    ):
        _log.warning(
            "Linear attention runs in plain PyTorch, which is slow. For its kernels: %s", install_hint("fla")
        )
    if not model.keyed_attention_dropout and config.model.attention_dropout_p:
        _log.info(
            "The fused kernel's attention dropout depends on the layout. train.exact=true removes that."
        )
