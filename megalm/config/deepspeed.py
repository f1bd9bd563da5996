"""Reading a DeepSpeed JSON. Settings that megalm has a key for go into the config, and the rest to the engine."""

import difflib
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from data_utils.readers import read_text_file
from megalm.config.deepspeed_spellings import SWITCHES, usual_entries, usual_key
from megalm.config.loading import nested
from megalm.config.schema import Config, ScriptConfig
from megalm.config.validation import AnyConfig, validate
from megalm.config.values import Size
from megalm.runtime.errors import UserError

_SAME_MEANING = {
    "train_batch_size": "train.global_batch",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_clipping": "train.clip_grad",
    "fp16.loss_scale_window": "fp16.window",
    "fp16.hysteresis": "fp16.hysteresis",
    "fp16.min_loss_scale": "fp16.min_scale",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.momentum": "optim.momentum",
    "optimizer.params.torch_adam": "deepspeed.torch_adam",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "scheduler.params.warmup_max_lr": "optim.lr",
    "scheduler.params.warmup_num_steps": "optim.warmup_steps",
    "scheduler.params.warmup_type": "optim.warmup",
    "scheduler.params.total_num_steps": "optim.decay_steps",
}
_NAMES = {
    "optimizer.type": ("optim.name", {"adam": "adamw", "adamw": "adamw", "sgd": "sgd", "lion": "lion"}),
    "scheduler.type": (
        "optim.schedule",
        {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"},
    ),
}
# Other values would change the run, or put the state where no checkpoint finds it.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "bf16.check_grad_overflow": (True,),
    "bf16.immediate_grad_update": (False,),
    "fp16.auto_cast": (False,),
    "fp16.consecutive_hysteresis": (False,),
    "gradient_predivide_factor": (1,),
    "prescale_gradients": (False,),
    "optimizer.params.adam_w_mode": (True,),
    "optimizer.params.bias_correction": (True,),
    "scheduler.params.warmup_min_lr": (0,),
    "scheduler.params.warmup_min_ratio": (0,),
    "zero_optimization.compute_grad_norm": (True,),
    "zero_optimization.elastic_checkpoint": (False,),
    "zero_optimization.legacy_stage1": (False,),
    "zero_optimization.load_from_fp32_weights": (True,),
    "zero_optimization.offload_optimizer.device": ("cpu", "none"),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "zero_optimization.offload_param.device": ("cpu", "none"),
    "zero_optimization.stage3_allgather_sequential": (False,),
    "zero_optimization.stage3_module_granularity_threshold": (0,),
    "zero_optimization.stage3_use_all_reduce_for_fetch_params": (False,),
    "zero_optimization.zero_hpz_partition_size": (1,),
    "zero_optimization.zero_quantized_gradients": (False,),
    "zero_optimization.zero_quantized_weights": (False,),
}
_TRANSLATED = (
    "gradient_accumulation_steps",
    "bf16.enabled",
    "fp16.enabled",
    "fp16.initial_scale_power",
    "fp16.loss_scale",
    "scheduler.params.cos_min_ratio",
    "zero_optimization.round_robin_gradients",
    "zero_optimization.stage",
    "zero_optimization.cpu_offload",
    "zero_optimization.cpu_offload_param",
)
# Of ZeRO's many options, those that leave each weight where `parallel/zero.py` looks for it.
_ZERO_TUNING = """allgather_bucket_size allgather_partitions contiguous_gradients ignore_unused_parameters
    cpu_offload_use_pin_memory stage3_model_persistence_threshold
    offload_optimizer.pin_memory offload_param.pin_memory overlap_comm reduce_bucket_size reduce_scatter
    stage3_gather_16bit_weights_on_model_save stage3_max_live_parameters stage3_max_reuse_distance
    stage3_param_persistence_threshold stage3_prefetch_bucket_size sub_group_size"""
_FOR_THE_ENGINE = (
    "activation_checkpointing",
    "communication_data_type",
    "comms_logger",
    "data_types.grad_accum_dtype",
    "dump_state",
    "flops_profiler",
    "memory_breakdown",
    "steps_per_print",
    "wall_clock_breakdown",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    *(f"zero_optimization.{key}" for key in _ZERO_TUNING.split()),
)
_KNOWN = (*_SAME_MEANING, *_NAMES, *_SUPPORTED, *_TRANSLATED, *_FOR_THE_ENGINE)
_MAX_DEPTH = 8
_MAX_SCALE_POWER = 127  # The largest power of two in fp32.


class DeepSpeedJson:
    """The JSON file that `deepspeed.config` names, if there is one. A value of "auto" counts as unset."""

    def __init__(self, config: Config | ScriptConfig) -> None:
        self._path = config.deepspeed.config if config.parallel.backend == "deepspeed" else None
        self._written: dict[str, Any] = {}
        self._spelling: dict[str, str] = {}  # How the file writes each key, for messages.
        entries = self._flatten(_read(self._path)) if self._path else ()
        switches = [key for key, allowed in _SUPPORTED.items() if isinstance(allowed[0], bool)]
        for spelling, key, value in usual_entries(entries, switches):
            if self._written.setdefault(key, value) != value and key in self._spelling:
                raise UserError(
                    f"{self._path}: {self._spelling[key]} and {spelling} are one setting, and they differ. Keep one."
                )
            self._spelling[key] = spelling
        self._in_file = dict(self._written)
        self._written |= {
            key: "auto" for key in map(usual_key, config.deepspeed.ignore) if key in self._written
        }
        self._values = {key: value for key, value in self._written.items() if value not in ("auto", None)}
        for key, value in self._values.items():
            if key in _SUPPORTED and value not in _SUPPORTED[key]:
                self._refuse(key, f"megalm supports only {' or '.join(map(repr, _SUPPORTED[key]))} there")
            if key in SWITCHES and not isinstance(value, bool):
                self._refuse(key, "it must be true or false")
            if key not in _KNOWN and not _is_for_the_engine(key):
                near = difflib.get_close_matches(key, _KNOWN, n=1, cutoff=0.8)
                hint = f". Did you mean {near[0]}?" if near else ""
                self._refuse(key, f"megalm does not support that key{hint}")

    @property
    def keys_of_the_run(self) -> list[str]:
        """The file's keys that `merged` copies into the config, as opposed to those passed on to the engine."""
        return [key for key in self._written if not _is_for_the_engine(key)]

    def value(self, key: str) -> Any:
        """Return the file's value for a dotted key, even if `deepspeed.ignore` lists it."""
        return None if self._in_file.get(key) == "auto" else self._in_file.get(key)

    def _flatten(self, section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            if isinstance(value, dict) and prefix.count(".") < _MAX_DEPTH:
                yield from self._flatten(value, f"{prefix}{key}.")
            else:
                yield prefix + key, _plain(value)

    def _refuse(self, key: str, reason: str) -> NoReturn:
        value, end = str(self._values[key])[:80], "" if reason.endswith("?") else "."
        raise UserError(f"{self._path}: {self._spelling[key]} is {value}, but {reason}{end}")

    def merged(self, config: AnyConfig, data_ranks: int) -> AnyConfig:
        """Return `config` with its unset keys filled in from the file. Raise UserError where the two disagree."""
        if not self._values:
            return config
        values = config.model_dump(exclude_unset=True)
        if config.train.precision == "auto" and {"fp16.enabled", "bf16.enabled"} & self._values.keys():
            del values["train"]["precision"]  # The file decides.
        given = {f"{name}.{key}" for name, keys in values.items() for key in keys if keys[key] is not None}
        stated: list[tuple[str, str, Any]] = list(self._stated(config, data_ranks))
        for _, key, value in [*stated, *self._implied(config)]:
            name, field = key.split(".")
            if key not in given and values.setdefault(name, {}).get(field) is None:
                values[name][field] = value
        if config.train.global_tokens:
            values["train"].pop("global_batch", None)
        try:
            merged = validate(type(config), values)
        except UserError as error:
            raise UserError(f"With the values of {self._path}, {error}") from None
        for source, key, value in stated:
            name, field = key.split(".")
            now = merged.global_batch if field == "global_batch" else getattr(getattr(merged, name), field)
            if (list(now) if isinstance(now, tuple) else now) != value:
                self._refuse(
                    source, f'{key} is {now}, not {value}. Remove one of them, or write "auto" in the file'
                )
        self._check_choices(merged, data_ranks)
        return merged

    def _stated(self, config: Config | ScriptConfig, data_ranks: int) -> Iterator[tuple[str, str, Any]]:
        """Yield (DeepSpeed's key, megalm's key, megalm's value) for each setting in the file."""
        values = self._values
        fp16_is_off = values.get("fp16.enabled") is False
        for source, key in _SAME_MEANING.items():
            if source in values and not (fp16_is_off and source.startswith("fp16.")):
                yield source, key, values[source]
        for source, (key, names) in _NAMES.items():
            if source in values:
                if (name := str(values[source]).lower()) not in names:
                    self._refuse(source, f"megalm has only {', '.join(names)} here. Remove it, and set {key}")
                yield source, key, names[name]
        for precision in ("fp16", "bf16"):
            if values.get(f"{precision}.enabled"):
                # fp8 quantizes the matmuls of a bf16 run.
                is_fp8 = (precision, config.train.precision) == ("bf16", "fp8")
                yield f"{precision}.enabled", "train.precision", "fp8" if is_fp8 else precision
        if values.get("fp16.loss_scale") and not fp16_is_off:
            yield "fp16.loss_scale", "fp16.loss_scale", values["fp16.loss_scale"]
        if (source := "fp16.initial_scale_power") in values and not fp16_is_off:
            if values[source] not in range(_MAX_SCALE_POWER + 1):
                self._refuse(source, f"it must be a whole number from 0 to {_MAX_SCALE_POWER}")
            yield source, "fp16.initial_scale", 2 ** values[source]
        if (source := "zero_optimization.stage") in values:
            yield source, "parallel.zero", values[source] or 1
        if (source := "scheduler.params.cos_min_ratio") in values:
            if not isinstance(values[source], int | float):
                self._refuse(source, "it must be a number")
            yield source, "optim.min_lr", values[source] * self._peak_lr(config)
        if offloaded := [source for source, on in self._offloads().items() if on]:
            yield offloaded[-1], "deepspeed.offload", "all" if "param" in offloaded[-1] else "optimizer"
        yield from self._batch(config, data_ranks)

    def _peak_lr(self, config: Config | ScriptConfig) -> float:
        lr = self._values.get("optimizer.params.lr")
        return lr if isinstance(lr, int | float) else config.optim.lr

    def _offloads(self) -> dict[str, bool]:
        keys = ("cpu_offload", "offload_optimizer.device", "cpu_offload_param", "offload_param.device")
        present = [key for key in (f"zero_optimization.{key}" for key in keys) if key in self._values]
        return {key: self._values[key] in ("cpu", True) for key in present}

    def _count(self, key: str) -> int:
        try:
            return TypeAdapter(Size).validate_python(self._values[key])
        except ValidationError:
            self._refuse(key, "it must be a whole number above 0")

    def _batch(self, config: Config | ScriptConfig, data_ranks: int) -> Iterator[tuple[str, str, int]]:
        """Derive the global batch or the micro-batch, whichever is missing, from the accumulation steps."""
        train, values = config.train, self._values
        steps_key, micro_key = "gradient_accumulation_steps", "train_micro_batch_size_per_gpu"
        micro: Any = self._count(micro_key) if micro_key in values else train.micro_batch
        steps = self._count(steps_key) if steps_key in values else None
        has_global_batch = "train_batch_size" in values or train.global_batch or train.global_tokens
        if not has_global_batch and micro and (steps or micro_key in values):
            yield steps_key if steps else micro_key, "train.global_batch", micro * (steps or 1) * data_ranks
        elif steps and not micro:
            batch = self._count("train_batch_size") if "train_batch_size" in values else config.global_batch
            yield steps_key, "train.micro_batch", math.ceil(batch / (steps * data_ranks))

    def _implied(self, config: Config | ScriptConfig) -> Iterator[tuple[str, str, Any]]:
        """DeepSpeed's defaults, where they differ from megalm's and a section calls for them."""
        optimizer, schedule = (str(self._values.get(key, "")).lower() for key in _NAMES)
        if schedule:
            yield "", "optim.warmup", "log"
        if schedule and "scheduler.params.warmup_num_steps" not in self._written:
            yield "", "optim.warmup_steps", 1000
        if schedule == "warmupcosinelr":
            yield "", "optim.min_lr", 1e-4 * self._peak_lr(config)
        if optimizer == "sgd":
            yield "", "optim.momentum", 0.0

    def _check_choices(self, merged: Config | ScriptConfig, data_ranks: int) -> None:
        """Refuse a config that turns on what the file turns off, or has another number of accumulation steps."""
        values, train = self._values, merged.train
        if values.get(key := f"{train.precision.replace('fp8', 'bf16')}.enabled") is False:
            self._refuse(key, f"train.precision is {train.precision}")
        if values.get("fp16.loss_scale") == 0 and merged.fp16.loss_scale:
            self._refuse("fp16.loss_scale", f"the config fixes it at {merged.fp16.loss_scale:g}")
        for key, on in self._offloads().items():
            if not on and merged.deepspeed.offload in (("all",) if "param" in key else ("optimizer", "all")):
                self._refuse(key, f"deepspeed.offload is {merged.deepspeed.offload}")
        key = "gradient_accumulation_steps"
        if key in values and self._count(key) != (steps := _accumulation_steps(merged, data_ranks)):
            self._refuse(
                key,
                f"a batch of {merged.global_batch} on {data_ranks} data-parallel rank(s), in micro-batches of "
                f"{train.micro_batch}, takes {steps}",
            )

    def notices(self, config: Config | ScriptConfig) -> list[str]:
        notices = []
        absent = [key for key in config.deepspeed.ignore if usual_key(key) not in self._written]
        if self._path and absent:
            notices.append(f"{self._path} has no {absent[0]} for deepspeed.ignore to leave out.")
        if "optimizer.type" in self._values and "schedule" not in config.optim.model_fields_set:
            notices.append(f"{self._path} has no scheduler, so optim.schedule is {config.optim.schedule}.")
        if self._values.get("zero_optimization.round_robin_gradients"):
            notices.append(f"round_robin_gradients of {self._path} is off: it hides where each weight lies.")
        if self._values.get("zero_optimization.stage") == 0:
            notices.append(f"ZeRO stage 0 of {self._path} runs as stage 1: the same run, in less memory.")
        configures_recompute = any(key.startswith("activation_checkpointing.") for key in self._values)
        if configures_recompute and not config.deepspeed.recompute:
            notices.append(
                f"activation_checkpointing in {self._path} has no effect without deepspeed.recompute."
            )
        return notices

    def engine_settings(self, config: Config | ScriptConfig, data_ranks: int) -> dict[str, Any]:
        """Return the engine's config, given a merged config. The backend adds precision and gradient clipping."""
        hidden, offload = config.model.hidden, config.deepspeed.offload
        block = max(12 * hidden**2, 2**20)
        # An encoder-decoder's number of micro-batches varies. The engine only has to expect more than one.
        min_steps = 2 if config.model.has_encoder and config.micro_batch() else 1
        micro_batch = config.micro_batch() or math.ceil(config.global_batch / data_ranks)
        flat = {
            "communication_data_type": "fp32",
            "data_types.grad_accum_dtype": "fp32",
            "activation_checkpointing.number_checkpoints": config.model.total_layers,
            "zero_optimization.reduce_bucket_size": block,
            "zero_optimization.stage3_prefetch_bucket_size": block,
            "zero_optimization.stage3_param_persistence_threshold": 10 * hidden,
            **{key: value for key, value in self._values.items() if _is_for_the_engine(key)},
            "zero_optimization.stage": config.parallel.zero,
            "zero_optimization.offload_optimizer.device": "none" if offload == "none" else "cpu",
            "zero_optimization.offload_param.device": "cpu" if offload == "all" else "none",
            "zero_force_ds_cpu_optimizer": False,
            "train_micro_batch_size_per_gpu": micro_batch,
            "gradient_accumulation_steps": max(_accumulation_steps(config, data_ranks), min_steps),
        }
        return nested(flat)


def _plain(value: Any) -> Any:
    """Convert a quoted number to a number. Files that a shell script wrote often have them."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"\d{1,18}(\.\d*)?([eE][-+]?\d\d?)?", value := value.strip()):
        return int(number) if (number := float(value)).is_integer() else number
    return value


def _is_for_the_engine(key: str) -> bool:
    return key in _FOR_THE_ENGINE or key.partition(".")[0] in _FOR_THE_ENGINE


def _accumulation_steps(config: Config | ScriptConfig, data_ranks: int) -> int:
    share = math.ceil(config.global_batch / data_ranks)
    return math.ceil(share / (config.micro_batch() or share))


def _read(path: str) -> dict[str, Any]:
    import hjson  # As DeepSpeed reads these files, comments and all.

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            raise UserError(f"{path} sets {next(n for n in names if names.count(n) > 1)} twice. Keep one.")
        return dict(pairs)

    if not os.path.isfile(os.path.expanduser(path)):
        raise UserError(f"deepspeed.config is {path}, and there is no such file.")
    try:
        content = hjson.loads(read_text_file(Path(path).expanduser()), object_pairs_hook=unique)
    except UserError:
        raise
    except (ValueError, RecursionError, OverflowError, IndexError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict) or not content:
        raise UserError(f"{path} must hold a JSON object with DeepSpeed's settings.")
    return content
