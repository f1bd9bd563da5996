"""The whole config, and the checks that span its sections. docs/config.md is generated from the keys' docstrings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from megalm.config.data import DECODER_KEYS, SEQ2SEQ_KEYS, DataConfig
from megalm.config.evals import EVALS_PREFIX, EvalsConfig
from megalm.config.model import ModelConfig
from megalm.config.optim import Fp16Config, OptimConfig
from megalm.config.parallel import DeepSpeedConfig, FsdpConfig, ParallelConfig
from megalm.config.phases import PhaseConfig
from megalm.config.registry import find_part
from megalm.config.run_sections import CheckpointConfig, GuardConfig, RunConfig, TrainConfig, WandbConfig
from megalm.config.seq2seq import NoiseConfig, TranslateConfig
from megalm.config.training_options import LoadingConfig, LossConfig
from megalm.config.values import (
    Section,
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
