"""The configs of a replay: those of the run's jobs, on the ranks at hand, and without anything that writes."""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from data_utils.preparation import cache_folder
from megalm.config import (
    Config,
    DeepSpeedJson,
    ParallelConfig,
    config_from_dict,
    overridden_keys,
    plan_segments,
)
from megalm.config.validation import KEYS
from megalm.runtime.errors import UserError
from megalm.tasks import default_micro_batch
from megalm.tools.replay.history import History
from megalm.tools.replay.records import Job, job_of

Values = dict[str, Any]

_LAYOUT_SECTIONS = ("parallel", "fsdp", "deepspeed")
_MICRO_BATCH = ("train.micro_batch", "train.micro_tokens")
_ROUNDING_KEYS = (
    *_MICRO_BATCH,
    *("train.precision", "train.exact", "train.tf32", "train.apex", "train.compile"),
    *("train.recompute", "train.recompute_layers"),
)
_PLACES = (
    *("data.train", "data.mono", "data.parallel", "data.valid_mono", "data.valid_parallel", "data.tokenizer"),
    *("data.chat_template", "model.init_from", "run.resume_from", "loss.parent"),
)
_HARMLESS = (
    *("data.cache_dir", "data.range_cache_gib", "data.storage_timeout", "data.prefetch"),
    *("run.hang_timeout", "run.imports", "checkpoint.load_in_turn"),
)
# What a replay sets, whatever the run had. It validates nothing, and saves only where the config changes on its way.
_QUIET: dict[str, Values] = {
    "run": {
        "time_limit": None,
        "imports": [],
        "callbacks": {},
        "allow_changes": ["run", "model", "data", "data.split", "noise", "train", "loss", "optim", "fp16"],
    },
    "train": {
        **dict.fromkeys(("log_every", "eval_every", "save_every", "patience"), 0),
        **dict.fromkeys(("layer_stats_every", "histogram_every", "profile_steps"), 0),
        "ema_decay": None,
        "peak_tflops": 1,  # So that it is not measured.
        "compile": False,  # Compiled blocks and CUDA graphs would hide the layers' outputs.
        "cuda_graphs": False,
    },
    "guard": {"check_every": 0},
    "checkpoint": {"keep_last": 1, "keep_best": False, "background": False},
}


def check_overrides(overrides: Sequence[str]) -> None:
    for override in overrides:
        name, _, value = override.partition("=")
        section, *rest = name.strip().split(".", 2)
        is_in_a_phase = section == "phases" and len(rest) == 2 and "." in rest[1]
        for key in sorted(_keys_of([f"{rest[1]}={value}" if is_in_a_phase else override])):
            is_free = _is_of_the_layout(key) or key in (*_ROUNDING_KEYS, *_PLACES, *_HARMLESS)
            # The config's own check has a better message for a misspelled key.
            if not is_free and (key in KEYS or key.startswith("phases")):
                raise UserError(
                    f"A replay cannot set {name if section == 'phases' else key}, since it repeats the run as it "
                    "was. It can set the layout, the micro-batch, recomputation, the precision, and where the data "
                    "lies. To try another setting, branch from a checkpoint with run.resume_from."
                )


def _keys_of(overrides: Sequence[str]) -> set[str]:
    """The keys that overrides set in whole or in part, such as "loss.terms" for "loss.terms.mine.weight"."""
    return {".".join(key.split(".")[:2]) for key in overridden_keys(overrides)}


def _is_of_the_layout(key: str) -> bool:
    return key.partition(".")[0] in _LAYOUT_SECTIONS and key not in ("deepspeed.config", "deepspeed.ignore")


def _replaces_the_layout(keys: Collection[str]) -> bool:
    return any(key.startswith("parallel.") for key in keys)


def changes_rounding(overrides: Sequence[str]) -> bool:
    """Whether the overrides may change the rounding in a way that a job's recorded setting does not show."""
    keys = _keys_of(overrides) - {*_PLACES, *_HARMLESS, "train.compile", "train.precision"}
    return any(not key.startswith("parallel.") for key in keys)


def replay_configs(run: Path, history: History, overrides: Sequence[str], ranks: int) -> list[Config]:
    """One config for each range of steps in which the run kept its course. Each but the last has a `train.stop_at`."""
    ranges: list[list[Job]] = []
    for job in history.jobs:
        if ranges and _same_course(ranges[-1][-1], job):
            ranges[-1].append(job)
        else:
            ranges.append([job])
    configs = []
    for jobs, following in zip(ranges, [*ranges[1:], None], strict=True):
        # Of jobs that are the same run, the replay should round as the one that ran the step in question.
        job = next((own for own in jobs if own is job_of(history.jobs, history.step)), jobs[-1])
        config = _config_of(job, run, overrides, ranks)
        skipped = jobs[0].skip_loading if jobs[0].step >= history.start else []
        config = config.replace("checkpoint", skip_loading=skipped)
        configs.append(config.replace("train", stop_at=following[0].step if following else None))
    return configs


def _same_course(earlier: Job, later: Job) -> bool:
    if later.skip_loading:
        return False
    if earlier.config.get("phases") or later.config.get("phases"):  # An identity is that of one phase.
        return _without_skip_steps(earlier.config) == _without_skip_steps(later.config)
    return bool(later.identity) and earlier.identity == later.identity


def _without_skip_steps(values: Values) -> Values:
    return {**values, "train": {**values.get("train", {}), "skip_steps": []}}


def _config_of(job: Job, run: Path, overrides: Sequence[str], ranks: int) -> Config:
    values, given = copy.deepcopy(job.config), _keys_of(overrides)
    _remove(values, ["checkpoint", "evals", "wandb", "guard"])
    _remove(values, [f"{section}.{key}" for section, keys in _QUIET.items() for key in keys])
    for section, keys in _QUIET.items():
        values[section] = (values.get(section) or {}) | copy.deepcopy(keys)
    if values.get("data", {}).get("tokenizer") != "char":  # Its alphabet comes from the held-out data too.
        _remove(values, ["data.valid", "data.test"])
    if values["train"].get("precision") == "auto":
        values["train"]["precision"] = job.precision.replace("tf32", "fp32")

    if job.setting.get("ranks") != ranks or _replaces_the_layout(given):
        values = _on_another_layout(values, job, ranks, given)
    # An override holds in every phase, except that each phase has data of its own.
    replaced = given | set(_MICRO_BATCH if given & set(_MICRO_BATCH) else ())
    _remove(values, [key for key in replaced if key in _ROUNDING_KEYS])
    return _with_cache_outside(config_from_dict(values, overrides), run)


def _sections_by_phase(values: Values) -> Iterator[Values]:
    yield values
    yield from values.get("phases") or ()


def _remove(values: Values, names: Collection[str]) -> None:
    """Remove these sections and keys from the config and from each of its phases."""
    for sections in _sections_by_phase(values):
        for section, _, key in (name.partition(".") for name in names):
            if key:
                (sections.get(section) or {}).pop(key, None)
            else:
                sections.pop(section, None)


def _on_another_layout(values: Values, job: Job, ranks: int, given: Collection[str]) -> Values:
    """Replace the run's layout, and keep its micro-batch so that a pass needs no more memory for activations."""
    whole = config_from_dict(values)
    stored = ParallelConfig.model_validate(job.setting.get("parallel") or whole.parallel.model_dump())
    replicas = max(1, job.setting.get("ranks", 1) // stored.replica_size)
    if whole.phases and whole.deepspeed.config:  # Without phases, the config has the file's values already.
        whole = DeepSpeedJson(whole).merged(whole, replicas)
        values = whole.model_dump(mode="json", exclude_unset=True)
    _remove(values, _LAYOUT_SECTIONS)
    if not _replaces_the_layout(given):
        values["parallel"] = _fitted(stored, ranks)
        if any(key.startswith(f"{stored.backend}.") for key in given):  # Such as offloading, to fit one GPU.
            values["parallel"] |= stored.model_dump(include={"backend", "zero"})
    if job.recompute:  # With phases, the config does not show what `parallel: auto` chose.
        values["train"]["recompute"] = job.recompute
    segments = plan_segments(whole)
    own = next((segment.config for segment in segments if segment.stop > job.step), whole)
    if not (whole.train.micro_batch or whole.train.micro_tokens):
        micro_batch, micro_tokens = job.setting.get("micro_batch", (None, None))
        if micro_batch or micro_tokens:
            values["train"] |= {"micro_batch": micro_batch, "micro_tokens": micro_tokens}
        elif own.batch_varies:
            share = default_micro_batch(own.train.global_tokens or 0, replicas, stored.pipeline)
            values["train"]["micro_tokens"] = max(own.data.seq_len, share)
        else:
            values["train"]["micro_batch"] = default_micro_batch(own.global_batch, replicas, stored.pipeline)
    return values


def _fitted(stored: ParallelConfig, ranks: int) -> Values:
    """As much of each of the run's axes as divides `ranks`, since the model may need them to fit in memory."""
    if ranks == 1:
        return {}
    tensor = math.gcd(stored.tensor, ranks)
    pipeline = math.gcd(stored.pipeline, ranks // tensor)
    holders = ranks // tensor // pipeline
    return {
        "tensor": tensor,
        "sequence": stored.sequence and tensor > 1,
        "pipeline": pipeline,
        "context": math.gcd(stored.context, holders),
        "expert": math.gcd(stored.expert, holders),
        # FSDP shards what ZeRO does, and keeps the gradients for the table of layers.
        "backend": "ddp" if stored.backend == "ddp" else "fsdp",
    }


def is_inside(path: Path, run: Path) -> bool:
    return path.resolve().is_relative_to(run.resolve())


def _with_cache_outside(config: Config, run: Path) -> Config:
    """Opening raw files writes to the cache, even if they have been tokenized before."""
    if is_inside(cache_folder(config.data.cache_dir), run):
        config = config.replace("data", cache_dir=None)
    if is_inside(cache := cache_folder(config.data.cache_dir), run):
        raise UserError(
            f"The cache {cache} lies in the run, which a replay leaves alone. Set data.cache_dir."
        )
    return config
