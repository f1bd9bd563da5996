"""Comparing a config with the saved run that it resumes: which differences are refused, and which get a notice."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from megalm.checkpoint import Checkpoint
from megalm.config import TRAINING_KEYS, CheckpointConfig, Config
from megalm.convert import StoredModel
from megalm.corpora import Corpora
from megalm.optim import rate_at
from megalm.runtime.errors import UserError

_SEQ2SEQ_COURSE = (
    "parallel_share",
    "temperature",
    "order",
    "buckets",
    "max_words",
    "max_source_words",
    "max_target_words",
)

_SPLIT_KEYS = ("data.split", "data.split_by", "data.split_assignment")


def check_shape(config: Config, saved: StoredModel, *, fine_tuning: bool, starts_anew: bool = False) -> None:
    """Refuse a change of the model's shape. `run.allow_changes` cannot allow one, since the weights would not fit.

    A branch or a phase `starts_anew`, and may change what no tensor depends on.
    """
    now, then = config.model.shape(), saved.config.shape()
    free = saved.config.context_keys | saved.config.addition_keys if fine_tuning else set()
    free |= saved.config.keys_without_tensors if starts_anew else set()
    fix = "start a new run in another run.dir"
    if fine_tuning:
        fix = "set loading.partial=true to take what fits"
    elif config.run.resume_from:
        fix = "take the weights alone, by model.init_from"
    branch = fix if fine_tuning else "branch from it with run.resume_from, which may change this key"
    for key in now:
        if now[key] != then[key] and key not in free:
            raise UserError(
                f"model.{key} is {now[key]}, but {saved.path} was trained with {then[key]}. A saved model's shape "
                f"cannot change: restore the value, or {branch if key in saved.config.keys_without_tensors else fix}."
            )


def _course(config: Config, data: dict[str, Any]) -> dict[str, Any]:
    """The values that decide the losses, by the key that a user would change. All other keys may differ on a resume."""
    whole = {
        section: getattr(config, section).model_dump(mode="json")
        for section in ("optim", "fp16", "noise", "loss")
    }
    del whole["fp16"]["initial_scale"]  # The checkpoint has the present scale.
    weights = data["weights"] and [round(weight / sum(data["weights"]), 12) for weight in data["weights"]]
    batch = f"{config.train.global_tokens} tokens" if config.batch_varies else config.global_batch
    return {
        "run.seed": config.run.seed,
        "model.attention_dropout": config.model.attention_dropout_p,
        "model.hidden_dropout": config.model.hidden_dropout_p,
        "model.activation_dropout": config.model.activation_dropout_p,
        **{f"data.{key}": getattr(config.data, key) for key in _SEQ2SEQ_COURSE},
        **{f"model.{key}": getattr(config.model, key) for key in TRAINING_KEYS},
        "data.split": config.data.split,
        "data.split_by": config.data.split_by,
        "data.split_assignment": config.data.split_assignment,
        "data.train": ([source["content"] for source in data["sources"]], weights),
        "data.seq_len": config.data.seq_len,
        "data.shuffle_block": config.data.shuffle_block,
        "data.samples": config.samples,
        "data.shuffle_stream": config.data.shuffle_stream,
        "data.mask_eod_loss": config.data.mask_eod_loss,
        "data.reset_positions": config.data.reset_positions,
        "data.reset_attention": config.data.reset_attention,
        "train.global_batch": batch,
        "train.precision": config.train.precision,
        "train.clip_grad": config.train.clip_grad,
        "train.label_smoothing": config.train.label_smoothing,
        **{f"{section}.{key}": value for section, values in whole.items() for key, value in values.items()},
    }


def run_identity(config: Config, corpora: Corpora) -> str:
    """A hash that is equal for two configs that give the same run."""
    shape = config.model.shape()
    return hashlib.sha256(json.dumps([shape, _course(config, corpora.identity())]).encode()).hexdigest()[:16]


def without_splits(data: Mapping[str, Any]) -> dict[str, Any]:
    """The identity of a run's data, without its long description of the files that are split."""
    return {**data, "sources": [{key: own[key] for key in ("name", "content")} for own in data["sources"]]}


def check_changes(
    config: Config,
    corpora: Corpora,
    steps: int,
    saved: Config,
    checkpoint: Checkpoint,
    planned: Collection[str] = (),
) -> list[str]:
    """Refuse what contradicts the saved run, unless run.allow_changes names it. Returns notices.

    The keys or sections that a phase has `planned` to change at this step need no notice.
    """
    state = checkpoint.manifest.state
    now, then = _course(config, corpora.identity()), _course(saved, state["data"])
    shown = {"data.train": (show_data(corpora.identity()), show_data(state["data"]))}
    notices = []

    decay_end = config.optim.decay_steps or steps
    saved_decay_end = saved.optim.decay_steps or state["last_step"]
    if decay_end == saved_decay_end:
        now["optim.decay_steps"] = then["optim.decay_steps"]
    elif config.optim.decay_steps is saved.optim.decay_steps is None and config.optim.has_an_end:
        notice = (
            f"The run now has {steps} steps, not {saved_decay_end}, and the learning rate decays over them."
        )
        # With the same tokens or epochs in other batches, the old number of steps would no longer fit the run.
        same_length = (config.train.tokens, config.train.epochs) == (saved.train.tokens, saved.train.epochs)
        same_batch = all(now[key] == then[key] for key in ("train.global_batch", "data.seq_len"))
        if config.train.steps or not same_length or same_batch:
            notice += f" Set optim.decay_steps={saved_decay_end} to keep the old schedule."
        notices.append(notice)
    same_start = (config.model.init_from, config.loading) == (saved.model.init_from, saved.loading)
    if config.model.init_from and not same_start:
        notices.append(
            f"model.init_from and the loading section are not read: the run has checkpoints, and began from "
            f"{saved.model.init_from or 'new weights'}. To start from {config.model.init_from}, choose another run.dir."
        )
    if looser := _looser_retention(config.checkpoint, saved.checkpoint):
        notices.append(
            f"The checkpoints saved so far stay under the earlier job's {' and '.join(looser)}. Delete any that "
            "you do not need."
        )
    done = {step for step in config.train.skip_steps if step <= checkpoint.step}
    if not done <= set(saved.train.skip_steps):
        now["train.skip_steps"], then["train.skip_steps"] = config.train.skip_steps, saved.train.skip_steps

    refused = {}
    for key in now:
        if now[key] != then[key] and key not in planned and key.split(".")[0] not in planned:
            new, old = shown.get(key, (now[key], then[key]))
            name = _as_written(key, config)
            if {key, name, key.split(".")[0]} & set(config.run.allow_changes):
                notices.append(f"{name} changes from {old} to {new} at step {checkpoint.step + 1}.")
            else:
                refused[name] = f"{name} is {new}, and was {old}"
    same_split = all(now[key] == then[key] for key in _SPLIT_KEYS)
    accepted = "data.split" in config.run.allow_changes
    saved_data = known_by_content(state["data"], saved, config) if planned else state["data"]
    if same_split and not accepted and (conflict := corpora.split_conflict(saved_data)):
        raise UserError(
            f"{conflict}, so text would cross between training and validation. Restore it and list the new data "
            "as another source, or accept that by "
            f"'run.allow_changes=[{_as_written('data.train', config)},data.split]'."
        )
    if refused:
        raise UserError(
            f"The config contradicts the run saved in {checkpoint.path}: {'; '.join(refused.values())}. Restore "
            f"that, choose another run.dir, or go on with the change by 'run.allow_changes=[{','.join(refused)}]'."
        )
    return notices


def known_by_content(data: Mapping[str, Any], earlier: Config, later: Config) -> Mapping[str, Any]:
    """The identity of an `earlier` phase's `data`, without the names of the sources that a `later` phase drops.

    Two phases may read unrelated files of one name, such as web/train.jsonl and chat/train.jsonl.
    """
    if earlier.model.has_encoder:
        return data
    kept = [source.path for source in later.data.train]
    pairs = zip(earlier.data.train, data["sources"], strict=True)
    return {**data, "sources": [own if source.path in kept else {**own, "name": ""} for source, own in pairs]}


def _looser_retention(now: CheckpointConfig, then: CheckpointConfig) -> list[str]:
    """The saved run's settings that keep checkpoints which today's would prune."""
    keeps_more = {
        "keep_last": now.keep_last and not 0 < then.keep_last <= now.keep_last,
        "keep_every": now.keep_last and then.keep_every not in (0, now.keep_every),
    }
    return [f"checkpoint.{key}={getattr(then, key)}" for key, holds in keeps_more.items() if holds]


def describe_continuation(config: Config, steps: int, saved: Config, checkpoint: Checkpoint) -> list[str]:
    """Notices about what may surprise a user who resumes or branches from `checkpoint`."""
    state, notices = checkpoint.manifest.state, []
    if _order(config) != _order(saved) and _shares_sources(config, saved):
        notices.append(
            "With another run.seed, data.seq_len or data.split the samples come in a new order, so some that "
            "were seen will come again before the epoch ends."
        )
    if config.model.memory and config.global_batch != saved.global_batch:
        notices.append(
            "With another batch the rows are spread over the text anew, and their memory starts empty."
        )
    position = state["backend"]["schedule"]["position"]
    start = 1 if "schedule" in config.checkpoint.skip_loading else position
    now, then = rate_at(config.optim, steps, start), rate_at(saved.optim, state["last_step"], position)
    if not math.isclose(now, then, rel_tol=0.05):
        notices.append(f"The learning rate jumps from {then:.3g} to {now:.3g} at step {checkpoint.step + 1}.")
    unlisted = set(saved.train.skip_steps) - set(config.train.skip_steps)
    if ahead := sorted(step for step in unlisted if step > checkpoint.step):
        notices.append(f"The steps {ahead} stay left out, as in the saved run's train.skip_steps.")
    return notices


def _order(config: Config) -> tuple[Any, ...]:
    """What decides the order in which a source is read."""
    data = config.data
    in_blocks = data.shuffle_block and data.shuffle_block % data.seq_len == 0
    return config.run.seed, data.shuffle_block if in_blocks else data.seq_len, data.split, data.split_by


def _shares_sources(config: Config, saved: Config) -> bool:
    paths = [source.path for source in saved.data.train]
    return config.model.has_encoder or any(source.path in paths for source in config.data.train)


def _as_written(key: str, config: Config) -> str:
    if key == "data.train" and config.model.has_encoder:
        return "data.parallel" if config.data.parallel else "data.mono"
    section, _, name = key.partition(".")
    if section == "model" and name.endswith("_dropout") and getattr(config.model, name) is None:
        return "model.dropout"
    return "train.global_tokens" if key == "train.global_batch" and config.train.global_tokens else key


def show_data(data: dict[str, Any]) -> str:
    sources = ", ".join(f"{source['name']} (content {source['content'][:8]})" for source in data["sources"])
    return f"[{sources}]" + (f" at weights {data['weights']}" if data["weights"] else "")
