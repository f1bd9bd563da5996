"""The config and its smaller sections. docs/config.md is generated from the docstrings of their keys."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, WrapValidator, model_validator

from data_utils.storage import is_url, refuse_credentials
from megalm.config.changed_defaults import ChangedDefault
from megalm.config.data import DECODER_KEYS, SEQ2SEQ_KEYS, DataConfig
from megalm.config.evals import EVALS_PREFIX, EvalsConfig, lower_is_better
from megalm.config.model import ModelConfig
from megalm.config.optim import Fp16Config, OptimConfig
from megalm.config.parallel import DeepSpeedConfig, FsdpConfig, ParallelConfig
from megalm.config.phases import PhaseConfig
from megalm.config.registry import find_part
from megalm.config.seq2seq import NoiseConfig, TranslateConfig
from megalm.config.training_options import LoadingConfig, LossConfig
from megalm.config.values import (
    Amount,
    Count,
    ListOf,
    NamedParts,
    Positive,
    Rate,
    Seconds,
    Section,
    Size,
    Switch,
    Text,
    or_else,
)

# The keys of the loss section that mean nothing without a key of the model section.
_LOSS_NEEDS = {
    "balance": "experts",
    "balance_bias_rate": "balance_bias",
    "router_z_loss": "experts",
    "mtp_weight": "mtp_layers",
}

# The keys that `parallel: auto` may set, by section.
LAYOUT_KEYS = {
    "parallel": (
        *("tensor", "sequence", "pipeline", "interleave", "stage_layers", "schedule"),
        *("context", "context_all_gather", "expert", "backend"),
    ),
    "fsdp": ("sharding", "shard_size", "offload"),
    "train": ("micro_batch", "micro_tokens", "recompute"),
}


class RunConfig(Section):
    """Where the run lives, and how it starts and ends."""

    dir: Text
    """The run folder, which every host must see unless `checkpoint.remote` is set. If it already holds
    checkpoints, the run resumes from the newest."""
    seed: Count = 1234
    """The seed of the initial weights, the order of the data and dropout."""
    resume_from: Text | None = None
    """Start a new run from this checkpoint or run folder, with its optimizer state and its position in the data."""
    start_step: Count = 0
    """With `model.init_from`, begin the step count, the learning-rate schedule and the data at this step."""
    allow_changes: ListOf[Text] = []
    """The keys or sections that may differ from the saved run on a resume, such as `[optim.lr]`."""
    time_limit: Seconds | None = None
    """Save a checkpoint and exit after this long, such as `3h50m`."""
    hang_timeout: Seconds = 600
    """End the job if a rank makes no progress for this long."""
    lock_timeout: Seconds = 5
    """How long to wait for a run folder that another job has locked."""
    imports: ListOf[Text] = []
    """Python files or modules that [register your own parts](extending.md). Every rank imports them. They are never
    taken from a checkpoint, a run folder or a model folder."""
    callbacks: NamedParts = Field(default_factory=dict)
    """[Registered](extending.md) callbacks by name, each with its options, such as `{my_logger: {every: 10}}`."""


class TrainConfig(Section):
    """The training loop. Unless the config has `phases`, give the length as one of `steps`, `tokens` and `epochs`. An
    interval of 0 means never."""

    steps: Size | None = None
    """The length of the run in optimizer steps."""
    tokens: Size | None = None
    """The length of the run in tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """The length of the run in passes over the training data, rounded up to whole steps."""
    global_batch: Size | None = None
    """The number of samples in one step, summed over all data-parallel ranks. By default it is 16."""
    global_tokens: Size | None = None
    """The size of a step in tokens, as an alternative to `global_batch`."""
    micro_batch: Annotated[
        Size | Literal["auto"] | None, WrapValidator(or_else("a whole number greater than 0, or auto"))
    ] = None
    """The number of samples in one forward pass. Gradients are accumulated, so it changes memory and speed but not the
    losses. By default it is a rank's whole share of the batch. `auto` halves that until it fits in memory."""
    micro_tokens: Size | None = None
    """The size of one forward pass in tokens, as an alternative to `micro_batch`."""
    precision: Literal["fp32", "bf16", "fp16", "fp8", "auto"] = "fp32"
    """The dtype of the matmuls. Master weights and accumulated gradients stay in fp32. `auto` is bf16 on GPUs that
    support it, and otherwise fp32."""
    clip_grad: Amount = 1.0
    """Clip the global gradient norm to this value. 0 turns clipping off."""
    label_smoothing: Rate = 0.0
    """The label smoothing of the training loss. The validation loss has none."""
    recompute: Annotated[bool | Literal["selective"], WrapValidator(or_else("true, false or selective"))] = (
        False
    )
    """Activation checkpointing. `true` recomputes each block in the backward pass. `selective` recomputes only the
    activations that are large and cheap, and no big matmul."""
    recompute_layers: Size = 1
    """With `recompute: true`, how many consecutive blocks are recomputed as one."""
    compile: Annotated[Switch, ChangedDefault(False)] = "auto"
    """Compile each block with `torch.compile`. `auto` does so for GPU runs that are long enough to gain."""
    cuda_graphs: Switch = "auto"
    """Replay each micro-batch as a CUDA graph. `auto` does so for long GPU runs whose passes have no collective."""
    exact: bool = False
    """In half precision on GPUs, use deterministic kernels and attention dropout that does not depend on the layout.
    fp32 always does. It is slower."""
    apex: ListOf[Literal["adam", "layer_norm"]] = []
    """The kernels to take from NVIDIA's apex and not from torch."""
    log_every: Count = 1
    """Log the training metrics every this many steps."""
    eval_every: Count = 1000
    """Validate every this many steps, and after the last step."""
    eval_samples: Size | None = None
    """Validate on only this many samples from the start of each source. By default all are used."""
    eval_batch: Size | None = None
    """The number of samples that one rank evaluates at once. By default it is the same as in training."""
    patience: Count = 0
    """Stop early after this many validations in which `checkpoint.best_by` did not improve. 0 turns that off."""
    save_every: Count = 1000
    """Save a checkpoint every this many steps. Unless it is 0, the last step is saved too."""
    stop_at: Size | None = None
    """Save and exit with status 0 after this step. The learning-rate schedule still spans the whole run."""
    ema_decay: Annotated[Rate, Field(gt=0)] | None = None
    """Keep an exponential moving average of the weights with this decay, such as 0.999. It is validated as
    `valid_loss_ema`, and `megalm export --ema` writes it."""
    layer_stats_every: Count = 0
    """Log the norms of each layer's weights, gradients and update, and its largest attention logit, every this many
    steps."""
    histogram_every: Count = 0
    """Write histograms of the weights and gradients to TensorBoard every this many steps."""
    profile_steps: Count = 0
    """Profile this many steps, after a job's first three, into the run's `profile` folder. `--profile` sets 3."""
    tf32: bool = False
    """Let a GPU run fp32 matmuls in TF32."""
    skip_steps: ListOf[Size] = []
    """The steps whose batches are skipped. A rollback adds to this list in the run's `config.yaml`."""
    peak_tflops: Positive | None = None
    """The peak TFLOP/s of one device, against which MFU is computed. By default it is the rating of a known GPU, or
    else it is measured."""

    @property
    def lengths(self) -> list[str]:
        """The keys that give the run's length."""
        return [f"train.{key}" for key in ("steps", "tokens", "epochs") if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _check(self) -> Self:
        lengths = self.lengths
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
    """The W&B team or user."""
    name: Text | None = None
    """The run's name in W&B. By default it is the name of the run folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.project is None and (self.entity or self.name):
            raise ValueError("Set wandb.project, or nothing is logged to Weights & Biases")
        return self


class CheckpointConfig(Section):
    """Which checkpoints are kept, and how they are written and read."""

    keep_last: Count = 2
    """How many of the newest checkpoints to keep. 0 keeps all of them."""
    keep_every: Count = 0
    """Also save and keep each step that is a multiple of this. They are kept even if a later job omits this key."""
    at_start: bool = False
    """Also save a checkpoint before the first step."""
    deploy: Text | None = None
    """Export the model to this folder at each save, in transformers' format if that can express the model."""
    remote: Text | None = None
    """Also [upload the checkpoints](checkpoints.md#object-storage) to this URL, such as `s3://bucket/run`. A job whose
    run folder is empty resumes from there."""
    upload_timeout: Seconds = 600
    """At its end, a job waits for its uploads until no file has arrived for this long."""
    keep_best: bool = True
    """Also keep the checkpoint with the best validation metric. The link `RUN/best` points to it."""
    best_by: Text | None = None
    """The validation metric that defines the best, such as `valid_bleu` or `evals/TASK/acc`. Setting it saves a
    checkpoint at each new best. By default `valid_loss` ranks only the checkpoints that are saved anyway."""
    background: bool = True
    """Save asynchronously: copy the state to host memory, and write it while training continues."""
    load_in_turn: bool = False
    """Have the ranks of a host read one after another, to bound host memory."""
    skip_saving: ListOf[Literal["optimizer", "generators"]] = []
    """State to leave out of checkpoints. A run that resumes without it no longer gives the same losses."""
    skip_loading: ListOf[Literal["optimizer", "schedule", "generators"]] = []
    """State that this job initializes afresh, although the checkpoint has it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # A folder's files do not appear whole or not at all, as objects do.
        if self.remote is not None and not is_url(refuse_credentials(self.remote.removeprefix("file://"))):
            raise ValueError("checkpoint.remote must be a URL of object storage, such as s3://bucket/run")
        if self.changed("upload_timeout") and not self.remote:
            raise ValueError("checkpoint.upload_timeout means nothing without checkpoint.remote")
        return self

    def badness(self, metrics: Mapping[str, Any]) -> float | None:
        """The metric that ranks checkpoints, negated unless lower is better."""
        key = self.best_by or "valid_loss"
        if metrics.get(key) is None:
            return None
        return metrics[key] if lower_is_better(key) else -metrics[key]


class GuardConfig(Section):
    """Rolling back a run that diverges, or whose hardware computes wrongly."""

    max_rollbacks: Count = 3
    """How many rollbacks are allowed within 1,000 steps before the run fails. With 0, the first divergence ends it."""
    skip_batches: Size = 10
    """How many batches a rollback skips, ending with the bad one. It skips none from before its checkpoint."""
    max_overflows: Size = 5
    """How many steps in a row may have non-finite gradients, at the lowest loss scale, before the run rolls back."""
    spike: Annotated[Positive, Field(gt=1)] | None = None
    """Also roll back when the loss exceeds this multiple of its recent median, such as 1.5."""
    spike_window: Annotated[Size, Field(ge=2)] = 20
    """The number of recent steps over which `spike` takes the median."""
    check_every: Count = 500
    """How many steps lie between checks for ranks that compute wrongly or slowly. A spike brings one forward, and 0
    turns them off. A job on one rank has none."""


class _Sections(Section):
    """What `Config` and `ScriptConfig` share."""

    if TYPE_CHECKING:
        parallel: ParallelConfig
        fsdp: FsdpConfig
        deepspeed: DeepSpeedConfig
        train: TrainConfig

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        has_phases = bool(getattr(self, "phases", None))
        if not (has_phases or self.train.lengths):
            raise ValueError("Give the length of the run as train.steps, train.tokens or train.epochs")
        if has_phases and self.train.lengths:
            raise ValueError(
                f"The phases give the length of the run, so remove {self.train.lengths[0]}. To stop early, set "
                "train.stop_at"
            )
        return self

    @property
    def offloads(self) -> bool:
        """Whether the optimizer runs on the CPU, whatever the device."""
        by_backend = {"fsdp": self.fsdp.offload, "deepspeed": self.deepspeed.offload != "none"}
        return by_backend.get(self.parallel.backend, False)


class ScriptConfig(_Sections):
    """The sections that apply where a script brings its own module and data, as in Trainer and experiments."""

    model: ModelConfig = Field(default_factory=ModelConfig)  # Its sizes only tune DeepSpeed's buffers.
    train: TrainConfig
    optim: OptimConfig = OptimConfig()
    fp16: Fp16Config = Fp16Config()
    parallel: ParallelConfig = ParallelConfig()
    fsdp: FsdpConfig = FsdpConfig()
    deepspeed: DeepSpeedConfig = DeepSpeedConfig()

    @property
    def global_batch(self) -> int:
        return self.train.global_batch or 16

    def micro_batch(self) -> int | None:
        return None if self.train.micro_batch == "auto" else self.train.micro_batch


class Config(_Sections):
    """The complete config of a run, with one attribute for each section of docs/config.md."""

    run: RunConfig
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig
    noise: NoiseConfig = NoiseConfig()
    translate: TranslateConfig = TranslateConfig()
    train: TrainConfig
    evals: EvalsConfig = EvalsConfig()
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
    phases: list[PhaseConfig] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.phases:  # Each phase's own config is checked in full.
            return self._check_phases()
        if not (self.model.init_from or self.run.resume_from):  # Or else the shape is not known yet.
            self.check_model()
        if not self.data.trains and not (self.model.init_from and self.data.test):
            wanted = "data.mono or data.parallel" if self.model.has_encoder else "data.train"
            raise ValueError(f"{wanted} is missing, and has no default")
        if not self.model.init_from:
            if self.run.start_step:
                raise ValueError("run.start_step means nothing without model.init_from")
            for key in self.loading.changed():
                raise ValueError(f"loading.{key} means nothing without model.init_from")
        return self

    def _check_phases(self) -> Self:
        names = [phase.name for phase in self.phases]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two phases are called {repeated[0]}")
        if "optimizer" in self.checkpoint.skip_saving:
            raise ValueError(
                "Each phase takes the optimizer from a checkpoint, so remove it from checkpoint.skip_saving"
            )
        if self.run.start_step:
            raise ValueError("Phases count their steps from 0, so remove run.start_step")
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
            "loading": ["fresh=encoder"]
            if "encoder" in self.loading.fresh
            else self.loading.changed("encoder_layers"),
        }
        for key in (f"{section}.{key}" for section, keys in stated.items() for key in keys):
            raise ValueError(f"{key} is for an encoder-decoder such as mbart, and {arch}")

    def _check_loss(self) -> None:
        model, loss, labels = self.model, self.loss, len(set(self.loss.domains.values()))
        if model.learned_temperature and loss.temperature != 1:
            raise ValueError("model.learned_temperature takes the place of loss.temperature; remove one")
        if model.learned_temperature and loss.z_loss:
            raise ValueError(
                "model.learned_temperature rescales the logits that loss.z_loss holds down; remove one"
            )
        if labels and model.domains < max(2, labels):
            raise ValueError(
                f"loss.domains has {labels} domain(s), so model.domains must be at least {max(2, labels)}"
            )
        if max(loss.softmax_layers, default=0) > model.layers:
            raise ValueError(
                f"loss.softmax_layers must lie from 0 to the {model.layers} layers of the decoder"
            )
        if loss.changed("balance_weight") and not (model.experts or model.adaptor_experts):
            raise ValueError("loss.balance_weight means nothing without experts")
        for key, needed in _LOSS_NEEDS.items():
            if loss.changed(key) and not getattr(model, needed):
                raise ValueError(f"loss.{key} means nothing without model.{needed}")
        if model.capacity_factor and loss.balance == "global":
            raise ValueError(
                "model.capacity_factor routes each sequence on its own, so loss.balance cannot be global"
            )
        if loss.changed("balance_weight") and self.balance == "none" and not model.adaptor_experts:
            raise ValueError("loss.balance_weight means nothing unless loss.balance is global or sequence")
        for key in model.changed("qk_norm", "attention") if self.optim.qk_clip else ():
            raise ValueError(
                f"optim.qk_clip rescales the query and key weights, which model.{key} would undo or hide"
            )
        if model.mup_base_hidden and self.optim.name not in ("adamw", "adamw_8bit", "lion", "muon"):
            raise ValueError(
                f"model.mup_base_hidden has no rule for optim.name={self.optim.name}. Use adamw or muon"
            )
        if loss.changed("gate_weight") and not (model.head_gates or model.ffn_gates):
            raise ValueError("loss.gate_weight means nothing without gates")
        if loss.unify_encoder and not self.data.parallel:
            raise ValueError("loss.unify_encoder needs data.parallel")

    @property
    def best_every(self) -> int:
        """The interval of the metric that ranks checkpoints."""
        by_evals = (self.checkpoint.best_by or "").startswith(EVALS_PREFIX)
        return self.evals.every if by_evals else self.train.eval_every

    @property
    def balance(self) -> str:
        """`loss.balance`, or its default for this model."""
        default = (
            "sequence" if self.model.capacity_factor else "none" if self.model.balance_bias else "global"
        )
        return self.loss.balance or default

    @property
    def batch_varies(self) -> bool:
        return bool(self.train.global_tokens and (self.data.mono or self.data.parallel))

    @property
    def global_batch(self) -> int:
        """Samples in a step, whichever key gives them. Where `batch_varies`, the fewest."""
        if not self.train.global_tokens:
            return self.train.global_batch or 16
        return max(self.train.global_tokens // self.data.seq_len, 1 if self.batch_varies else 0)

    def micro_batch(self, length: int | None = None) -> int | None:
        """Samples of that length in a forward pass, whichever key gives them."""
        if self.train.micro_tokens:
            return max(1, self.train.micro_tokens // (length or self.data.seq_len))
        return None if self.train.micro_batch == "auto" else self.train.micro_batch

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

    def stated_layout_keys(self) -> set[str]:
        """The layout keys to which the config gives a value, even if it is the default. `parallel: auto` keeps them."""
        return {
            f"{section}.{key}"
            for section, keys in LAYOUT_KEYS.items()
            for key, value in getattr(self, section).model_dump(include=set(keys), exclude_unset=True).items()
            if value not in (None, "auto")
        }

    def with_checked_parts(self) -> Self:
        """Check that the optimizer, loss terms and callbacks are registered, and fill in their options' defaults.

        A stored config is not checked, so that a checkpoint opens without code that its model does not need.
        """

        def options(
            kind: str, name: str, given: Mapping[str, Any], key: str, options_key: str
        ) -> dict[str, Any]:
            return find_part(kind, name, key).validate(given, options_key).model_dump(mode="json")

        config = self
        if self.optim.is_registered:
            checked = options("optimizer", self.optim.name, self.optim.options, "optim.name", "optim.options")
            config = config.replace("optim", options=checked)
        for kind, section, field in (("loss", "loss", "terms"), ("callback", "run", "callbacks")):
            key = f"{section}.{field}"
            if parts := getattr(getattr(self, section), field):
                checked = {
                    name: options(kind, name, given, key, f"{key}.{name}") for name, given in parts.items()
                }
                config = config.replace(section, **{field: checked})
        return config

    def is_changed(self, key: str) -> bool:
        """Whether a key such as `data.order` is not at its default."""
        section, _, name = key.partition(".")
        return bool(getattr(self, section).changed(name))

    def replace(self, section: str, **values: Any) -> Self:
        """A copy with other values for some keys of one section."""
        old = getattr(self, section)
        new = type(old).model_validate({**old.model_dump(exclude_unset=True), **values})
        return self.model_copy(update={section: new})
