"""The keys of an experiment's config. Those of `trainer` are transformers', and docs/experiments.md lists them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from megalm.config import Amount, Count, ParallelConfig, Positive, Rate, Section, Share, Size, Text, listed
from megalm.frontends.experiment.registry import ConfigError

METRICS = ("loss", "seq_acc", "acc", "recall", "precision", "f1")

Strategy = Literal["no", "steps", "epoch"]
Object = dict[str, Any] | str


class Folders(Section):
    experiments: Text | None = None
    data: Text = "data"


class GlobalVariables(Section):
    seed: Count | None = None
    debug_mode: bool = False
    dataset_debug_mode: bool | None = None
    force_offline: bool = False
    wandb_entity: Text | None = None
    dirs: Folders = Folders()


class TrainerSettings(Section):
    type: Literal["seq2seq", "decoder_only"] | None = None
    max_steps: Size | Literal[-1] | None = None
    num_train_epochs: Positive | None = None
    per_device_train_batch_size: Size = 64
    per_device_eval_batch_size: Size = 32
    gradient_accumulation_steps: Size = 1
    target_batch_size: Size | None = None
    target_eval_batch_size: Size | None = None
    auto_compute_batch_size: bool = False
    optim: Literal["adamw_torch", "adamw_torch_fused", "adafactor", "lion", "lamb"] = "adamw_torch"
    learning_rate: Amount = 3e-5
    weight_decay: Amount = 0.05
    adam_beta1: Rate = 0.9
    adam_beta2: Rate = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Amount = 1.0
    label_smoothing_factor: Rate = 0.0
    lr_scheduler_type: Literal[
        "polynomial", "linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"
    ] = "polynomial"
    warmup_ratio: Share = 0.06
    warmup_steps: Count = 0
    seed: Count | None = None
    fp16: bool = False
    bf16: bool = False
    gradient_checkpointing: bool = False
    dataloader_num_workers: Count = 0
    eval_strategy: Strategy | None = None
    evaluation_strategy: Strategy | None = None
    eval_steps: Size = 2000
    save_strategy: Strategy = "steps"
    save_steps: Size = 2000
    save_total_limit: Count | None = 2
    logging_strategy: Strategy = "steps"
    logging_steps: Size = 100
    metric_for_best_model: Text = "seq_acc"
    greater_is_better: bool | None = None
    load_best_model_at_end: bool = False
    early_stopping: Count | None = None
    predict_with_generate: bool = True
    generation_max_length: Annotated[Size, Field(ge=2)] = 256
    generation_num_beams: Annotated[Size, Field(le=1000)] = 1
    report_to: Annotated[list[Literal["wandb", "tensorboard", "none"]], BeforeValidator(listed)] | None = None
    parallel: ParallelConfig = ParallelConfig()
    callbacks: list[Object] = []

    @property
    def metric(self) -> str:
        return self.metric_for_best_model.removeprefix("eval_")

    @property
    def sign(self) -> int:
        """What makes the metric greater where it is better."""
        greater = self.metric != "loss" if self.greater_is_better is None else self.greater_is_better
        return 1 if greater else -1

    @property
    def evaluates(self) -> Strategy:
        return self.eval_strategy or self.evaluation_strategy or "steps"

    def check(self) -> None:
        further = [key for key in self.parallel.changed() if key not in ("tensor", "backend", "zero")]
        problems = {
            "parallel": (further, f"has {', '.join(further)}, which only `megalm train` has"),
            "metric_for_best_model": (self.metric not in METRICS, f"must be one of {', '.join(METRICS)}"),
            "predict_with_generate": (
                not self.predict_with_generate and self.metric != "loss",
                "is false, so metric_for_best_model must be loss",
            ),
            "bf16": (self.bf16 and self.fp16, "and fp16 are both set"),
            "evaluation_strategy": (
                self.evaluation_strategy not in (None, self.evaluates),
                "is the older name of eval_strategy, and they differ",
            ),
            "early_stopping": (
                self.early_stopping and self.evaluates == "no",
                "counts evaluations, and there are none",
            ),
            "max_steps": (
                self.max_steps == -1 and not self.num_train_epochs,
                "is -1, so num_train_epochs is needed",
            ),
        }
        for key, (holds, reason) in problems.items():
            if holds:
                raise ConfigError(("trainer", key), reason)


class Settings(Section):
    project_name: Text | None = None
    directory: Text | None = None
    global_vars: GlobalVariables = GlobalVariables()
    model: Object
    tokenizer: Object = "whitespace"
    dataset: Object
    trainer: TrainerSettings = TrainerSettings()
    analyzers: list[Object] = []
    hp_search_space: Object | None = None
    sweep_run: bool | Text = False
