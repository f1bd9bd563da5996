"""The sections that say how a run is conducted: its folder, its length, its checkpoints and its guards."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WrapValidator, model_validator

from data_utils.storage import is_url, refuse_credentials
from megalm.config.changed_defaults import ChangedDefault
from megalm.config.evals import lower_is_better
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
    """State that this job initializes afresh, although the checkpoint has it. If the job is restarted by its
    launcher or requeued by Slurm, the checkpoints that it has saved meanwhile are loaded whole."""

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
