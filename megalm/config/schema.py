"""The config and its smaller sections. docs/config.md is generated from the docstrings of their keys."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from megalm.config.changed_defaults import ChangedDefault
from megalm.config.data import DECODER_KEYS, SEQ2SEQ_KEYS, DataConfig
from megalm.config.model import ModelConfig
from megalm.config.optim import Fp16Config, OptimConfig
from megalm.config.parallel import DeepSpeedConfig, FsdpConfig, ParallelConfig
from megalm.config.seq2seq import NoiseConfig, TranslateConfig
from megalm.config.training_options import LoadingConfig, LossConfig
from megalm.config.values import (
    Amount,
    Count,
    Positive,
    Rate,
    Seconds,
    Section,
    Size,
    Switch,
    Text,
    listed,
    or_else,
)


class RunConfig(Section):
    """Where the run lives, and how it starts and ends."""

    dir: Text
    """The run folder. Every host must see it. If it holds checkpoints, the run resumes."""
    seed: Count = 1234
    """Decides the initial weights, the order of the data and dropout."""
    resume_from: Text | None = None
    """A checkpoint or run folder to branch from, with its optimizer and data position."""
    start_step: Count = 0
    """With `model.init_from`: count the steps, the schedule and the data on from this step."""
    allow_changes: Annotated[list[Text], BeforeValidator(listed)] = Field(default_factory=list)
    """Keys or sections that may differ from the saved run on resuming, such as `[optim.lr]`."""
    time_limit: Seconds | None = None
    """Save and exit after this long, such as `3h50m`."""
    hang_timeout: Seconds = 600
    """End the job if a rank makes no progress for this long."""
    lock_timeout: Seconds = 5
    """How long to wait for a run folder that another job holds."""


class TrainConfig(Section):
    """The loop. Give the length by one of `steps`, `tokens` and `epochs`. An interval of 0 is off."""

    steps: Size | None = None
    """The length of the run in steps."""
    tokens: Size | None = None
    """The length in tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """The length in passes over the training data, rounded up to whole steps."""
    global_batch: Size | None = None
    """Samples in a step, over all ranks. By default 16."""
    global_tokens: Size | None = None
    """A budget of tokens for a step, in place of `global_batch`."""
    micro_batch: Annotated[
        Size | Literal["auto"] | None, WrapValidator(or_else("a whole number greater than 0, or auto"))
    ] = None
    """Samples in one forward pass, which never changes the run. By default a rank's share. `auto` halves to fit."""
    micro_tokens: Size | None = None
    """A budget of tokens for one forward pass, in place of `micro_batch`."""
    precision: Literal["fp32", "bf16", "fp16", "fp8", "auto"] = "fp32"
    """The type of the matmuls. Master weights and sums of gradients stay fp32. `auto` is bf16 on GPUs that have it."""
    clip_grad: Amount = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    label_smoothing: Rate = 0.0
    """Smoothing of the training loss. Validation has none."""
    recompute: Annotated[bool | Literal["selective"], WrapValidator(or_else("true, false or selective"))] = (
        False
    )
    """Recompute each block in the backward pass, to save memory. `selective` redoes only the cheap, bulky parts."""
    recompute_layers: Size = 1
    """Blocks that are recomputed as one."""
    compile: Annotated[Switch, ChangedDefault(False)] = "auto"
    """Compile each block with `torch.compile`. `auto` does so for GPU runs that are long enough to gain."""
    cuda_graphs: Switch = "auto"
    """Replay each micro-batch as a CUDA graph. `auto` does so for long GPU runs whose passes have no collective."""
    exact: bool = False
    """In half precision on GPUs, use keyed attention dropout and deterministic kernels, as fp32 does. Slower."""
    apex: Annotated[list[Literal["adam", "layer_norm"]], BeforeValidator(listed)] = Field(
        default_factory=list
    )
    """Kernels to take from NVIDIA's apex in place of torch's."""
    log_every: Count = 1
    """Steps between training rows in the metrics."""
    eval_every: Count = 1000
    """Steps between validations. The last step is validated too."""
    eval_samples: Size | None = None
    """Validate on only the first so many samples of each source."""
    eval_batch: Size | None = None
    """Samples that a rank scores at once. By default as in training."""
    patience: Count = 0
    """End the run after so many validations with no new best `checkpoint.best_by`. 0 is off."""
    save_every: Count = 1000
    """Steps between checkpoints. The last step is saved too, unless this is 0."""
    stop_at: Size | None = None
    """Save and exit with status 0 after this step. The schedule is that of the whole run."""
    histogram_every: Count = 0
    """Steps between histograms of the weights and gradients in TensorBoard."""
    profile_steps: Count = 0
    """Trace so many steps into the run's `profile` folder, after a job's first three. `--profile` sets 3."""
    tf32: bool = False
    """Let a GPU round the inputs of fp32 matrix products to TF32."""
    skip_steps: Annotated[list[Size], BeforeValidator(listed)] = Field(default_factory=list)
    """Steps whose batches are left out. Rollbacks add to this list in the run's `config.yaml`."""
    peak_tflops: Positive | None = None
    """One rank's peak rate, for FLOP utilisation. By default a known GPU's, or else measured."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        lengths = [f"train.{key}" for key in ("steps", "tokens", "epochs") if getattr(self, key) is not None]
        if not lengths:
            raise ValueError("Give the length of the run as train.steps, train.tokens or train.epochs")
        if len(lengths) > 1:
            raise ValueError(
                f"{' and '.join(lengths)} each give the length of the run; set all but one to null"
            )
        for size in ("global", "micro"):
            if getattr(self, f"{size}_batch") and getattr(self, f"{size}_tokens"):
                raise ValueError(
                    f"train.{size}_batch and train.{size}_tokens both size the batch; set one to null"
                )
        if self.patience and not self.eval_every:
            raise ValueError("train.patience counts validations, and train.eval_every is 0")
        return self


class WandbConfig(Section):
    """Weights & Biases. Once `project` is set, its `WANDB_*` variables supply the rest."""

    project: Text | None = None
    """Log to this project. By default nothing is logged."""
    entity: Text | None = None
    """The team or user."""
    name: Text | None = None
    """The run's name. By default the folder's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.project is None and (self.entity or self.name):
            raise ValueError("Set wandb.project, or nothing is logged to Weights & Biases")
        return self


class CheckpointConfig(Section):
    """Which checkpoints are kept, and how they are written and read."""

    keep_last: Count = 2
    """How many of the newest to keep. 0 keeps all."""
    keep_every: Count = 0
    """Also save and keep those whose step is a multiple of this. They stay if a later job leaves this out."""
    at_start: bool = False
    """Also save before the first step."""
    deploy: Text | None = None
    """A model folder that is refreshed at each save: transformers' where that can express the model."""
    keep_best: bool = True
    """Also keep the best among those saved at a validated step. `RUN/best` points to it."""
    best_by: Text | None = None
    """A validation metric, such as `valid_bleu`. Each new best is then saved. By default `valid_loss` only ranks."""
    background: bool = True
    """Write while training goes on, from a copy in host memory."""
    load_in_turn: bool = False
    """Have the ranks of a host read one after another, to bound host memory."""
    skip_saving: Annotated[list[Literal["optimizer", "generators"]], BeforeValidator(listed)] = Field(
        default_factory=list
    )
    """State to leave out. A run that resumes without it is no longer the same run."""
    skip_loading: Annotated[list[Literal["optimizer", "schedule", "generators"]], BeforeValidator(listed)] = (
        Field(default_factory=list)
    )
    """State that this job starts afresh, though the checkpoint has it."""

    def badness(self, metrics: Mapping[str, Any]) -> float | None:
        """The metric that ranks checkpoints, negated unless it is a loss."""
        key = self.best_by or "valid_loss"
        return None if metrics.get(key) is None else metrics[key] * (1 if "loss" in key.split("/")[0] else -1)


class GuardConfig(Section):
    """Rolling back a run that diverges."""

    max_rollbacks: Count = 3
    """Rollbacks within 1,000 steps before the run fails. With 0 it fails at once."""
    skip_batches: Size = 10
    """Batches that a rollback leaves out, ending with the bad one. It leaves out none before its checkpoint."""
    max_overflows: Size = 5
    """Non-finite gradients in a row, with no lower loss scale left to try, that count as divergence."""
    spike: Annotated[Positive, Field(gt=1)] | None = None
    """Also roll back when the loss exceeds this multiple of its recent median, such as 1.5."""
    spike_window: Annotated[Size, Field(ge=2)] = 20
    """Steps in that median."""


class Config(Section):
    """All that decides a run."""

    run: RunConfig
    model: ModelConfig = ModelConfig()
    data: DataConfig
    noise: NoiseConfig = NoiseConfig()
    translate: TranslateConfig = TranslateConfig()
    train: TrainConfig
    loss: LossConfig = LossConfig()
    loading: LoadingConfig = LoadingConfig()
    optim: OptimConfig = OptimConfig()
    fp16: Fp16Config = Fp16Config()
    parallel: ParallelConfig = ParallelConfig()
    fsdp: FsdpConfig = FsdpConfig()
    deepspeed: DeepSpeedConfig = DeepSpeedConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    guard: GuardConfig = GuardConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.model.init_from or self.run.resume_from):  # Or else the shape is not known yet.
            self.check_model()
        if not self.data.trains and not (self.model.init_from and self.data.test):
            wanted = "data.mono or data.parallel" if self.model.has_encoder else "data.train"
            raise ValueError(f"{wanted} is missing, and has no default")
        for key in (
            *["run.start_step"] * bool(self.run.start_step),
            *(f"loading.{k}" for k in self.loading.changed()),
        ):
            if not self.model.init_from:
                raise ValueError(f"{key} means nothing without model.init_from")
        return self

    def check_model(self) -> None:
        """Raise ValueError for a shape that cannot be, or for keys that this kind of model would not read."""
        self.model.check_shape()
        self._check_loss()
        arch = f"model.arch is {self.model.arch}"
        if self.model.has_encoder:
            for key in self.data.changed(*DECODER_KEYS):
                raise ValueError(
                    f"data.{key} means nothing where {arch}. It trains on data.mono and data.parallel, and "
                    "validates on data.valid_mono and data.valid_parallel"
                )
            return
        stated = {
            "data": self.data.changed(*SEQ2SEQ_KEYS),
            "noise": self.noise.changed(),
            "translate": self.translate.changed(),
            "loss": self.loss.changed("contrastive", "unify_encoder"),
            "loading": self.loading.changed("encoder_layers")
            + ["fresh=encoder"] * ("encoder" in self.loading.fresh),
        }
        for key in (f"{section}.{key}" for section, keys in stated.items() for key in keys):
            raise ValueError(f"{key} is for an encoder-decoder such as mbart, and {arch}")

    def _check_loss(self) -> None:
        model, loss, labels = self.model, self.loss, len(set(self.loss.domains.values()))
        problems = {
            "model.learned_temperature takes the place of loss.temperature; remove one": (
                model.learned_temperature and loss.temperature != 1
            ),
            f"loss.domains has {labels} domain(s), so model.domains must be at least that, and at least 2": (
                labels and model.domains < max(2, labels)
            ),
            f"loss.softmax_layers must lie from 0 to the {model.layers} layers of the decoder": (
                max(loss.softmax_layers, default=0) > model.layers
            ),
            "loss.balance_weight means nothing without experts": (
                loss.changed("balance_weight") and not (model.experts or model.adaptor_experts)
            ),
            "loss.gate_weight means nothing without gates": (
                loss.changed("gate_weight") and not (model.head_gates or model.ffn_gates)
            ),
            "loss.unify_encoder needs data.parallel": loss.unify_encoder and not self.data.parallel,
        }
        for problem, holds in problems.items():
            if holds:
                raise ValueError(problem)

    @property
    def batch_varies(self) -> bool:
        return bool(self.train.global_tokens and (self.data.mono or self.data.parallel))

    @property
    def global_batch(self) -> int:
        """Samples in a step, whichever key gives them. Where `batch_varies`, the fewest."""
        budget = self.train.global_tokens
        return (
            max(budget // self.data.seq_len, int(self.batch_varies))
            if budget
            else self.train.global_batch or 16
        )

    def micro_batch(self, length: int | None = None) -> int | None:
        """Samples of that length in a forward pass, whichever key gives them."""
        budget, size = self.train.micro_tokens, self.train.micro_batch
        return max(1, budget // (length or self.data.seq_len)) if budget else None if size == "auto" else size

    @property
    def samples(self) -> str:
        return self.data.samples or ("stream" if self.model.positions == "relative" else "packed")

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether every step's micro-batches have the same shapes."""
        return not self.model.has_encoder and self.samples != "document"

    @property
    def is_exact(self) -> bool:
        """Whether a GPU uses keyed attention dropout and deterministic kernels, as the CPU always does."""
        return self.train.exact or self.train.precision == "fp32"

    @property
    def shards_optimizer(self) -> bool:
        """Whether the default backend shards the optimizer's state over the data-parallel ranks."""
        wanted = self.parallel.shard_optimizer
        return self.optim.name != "adamw_8bit" if wanted == "auto" else wanted

    @property
    def offloads(self) -> bool:
        """Whether the optimizer runs on the host, whatever the device."""
        by_backend = {"fsdp": self.fsdp.offload, "deepspeed": self.deepspeed.offload != "none"}
        return by_backend.get(self.parallel.backend, False)

    def is_changed(self, key: str) -> bool:
        """Whether a key such as `data.order` is not at its default."""
        section, _, name = key.partition(".")
        return bool(getattr(self, section).changed(name))

    def replace(self, section: str, **values: Any) -> Self:
        """A copy with other values for some keys of one section."""
        old = getattr(self, section)
        new = type(old).model_validate({**old.model_dump(exclude_unset=True), **values})
        return self.model_copy(update={section: new})
