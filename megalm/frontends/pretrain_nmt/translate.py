"""From the flags to a megalm config."""

import os
import re
from pathlib import Path

from data_utils.tokenization import load_tokenizer
from megalm.checkpoint import CheckpointFolder, is_checkpoint
from megalm.config import SHAPE_KEYS, Config, ModelConfig, config_from_dict, nested
from megalm.convert import open_model
from megalm.frontends.flags import Flags, Keys
from megalm.frontends.pretrain_nmt.data import data_keys, noise_keys
from megalm.frontends.pretrain_nmt.lists import one_of, pairs
from megalm.frontends.pretrain_nmt.model import loss_keys, model_keys
from megalm.runtime.errors import UserError

_SEED = 621311
_FIXED = {"run.seed": _SEED, "train.log_every": 100, "train.eval_every": 0}
_WARMUP_START_LR = 1e-7
_HISTOGRAM_EVERY = 1000
_POSITIONS = 1024
_MBART25_LANGUAGES = 25
_SHARDING = {
    "FULL_SHARD": "full",
    "SHARD_GRAD_OP": "grad_op",
    "HYBRID_SHARD": "hybrid",
    "_HYBRID_SHARD_ZERO2": "hybrid_grad_op",
}


def model_path(flags: Flags) -> str:
    return os.path.normpath(os.path.expanduser(flags.model_path))


def translate(flags: Flags, ranks: int) -> Config:
    """Build the config for a job with `ranks` ranks. Warnings for the user are added to `flags.notices`."""
    keys = flags.keys() | _FIXED | data_keys(flags) | noise_keys(flags) | model_keys(flags) | loss_keys(flags)
    keys |= _batch(flags, ranks) | _optimizer(flags) | _backend(flags) | _saving(flags)
    keys |= _start(flags, keys) if flags.pretrained_model else _fresh(flags)
    keys["optim.warmup_from"] = _WARMUP_START_LR if flags.warmup_steps else None
    stated = {key: value for key, value in keys.items() if value is not None}
    return config_from_dict(nested(stated), flags.set or ())


def _batch(flags: Flags, ranks: int) -> Keys:
    flags.require_positive("batch_size", "multistep_optimizer_steps")
    unit = "batch" if flags.batch_size_indicates_lines else "tokens"
    global_size = flags.batch_size * ranks * flags.multistep_optimizer_steps
    return {f"train.global_{unit}": global_size, f"train.micro_{unit}": flags.batch_size}


def _optimizer(flags: Flags) -> Keys:
    name, schedule = one_of(flags, adam_8bit="adamw_8bit", rms_adam="adamw_rms"), flags.lr_scheduler
    keys = {"optim.name": name, "optim.betas": [0.9, 0.995 if name else 0.999], "optim.min_lr": 0}
    if schedule == "linear":
        flags.unused("with the linear schedule", "cosine_scheduler_num_cycles")
    else:
        keys["optim.waves" if schedule == "cosine" else "optim.cycles"] = flags.cosine_scheduler_num_cycles
    return keys | {"optim.schedule": schedule.replace("_with", "")}


def _backend(flags: Flags) -> Keys:
    recompute = flags.gradient_checkpointing or flags.activation_checkpointing
    keys: Keys = {"train.precision": "fp16" if flags.fp16 else None, "train.recompute": recompute}
    if not flags.use_fsdp:
        return keys
    sharding, hosts = _SHARDING[flags.sharding_strategy], flags.nodes_per_hsdp_group
    keys |= {"parallel.backend": "fsdp", "fsdp.sharding": sharding}
    keys["fsdp.prefetch"] = 2 if flags.forward_prefetch or flags.backward_prefetch else None
    if not sharding.startswith("hybrid"):
        flags.unused(f"with {flags.sharding_strategy}", "nodes_per_hsdp_group")
    elif hosts < 1 or flags.nodes % hosts:
        raise UserError(f"--nodes_per_hsdp_group ({hosts}) must divide --nodes ({flags.nodes}).")
    else:
        keys["fsdp.shard_size"] = hosts * flags.gpus
    return keys


def _saving(flags: Flags) -> Keys:
    return {
        "run.dir": model_path(flags),
        "checkpoint.deploy": f"{model_path(flags)}_deploy",
        "checkpoint.at_start": flags.save_every > 0,
        "train.histogram_every": _HISTOGRAM_EVERY * flags.save_weights_and_gradeint_info,
    }


def _fresh(flags: Flags) -> Keys:
    keys = {"model.arch": "mbart", "data.tokenizer": flags.tokenizer_name_or_path}
    keys["model.max_positions"] = max(_POSITIONS, flags.hard_truncate_length)
    if flags.use_official_pretrained_tokenizer:
        tokenizer = load_tokenizer(flags.tokenizer_name_or_path)
        codes = sum(bool(re.fullmatch("[a-z]{2}_[A-Z]{2}", token)) for token in tokenizer.special_tokens)
        published = "mbart50" if codes > _MBART25_LANGUAGES else "mbart25" if codes else "bart"
        keys["model.token_layout"] = "mbart" if tokenizer.langs else published
    return keys


def _start(flags: Flags, keys: Keys) -> Keys:
    """A loaded model supplies the shape and the tokenizer, where no flag is given for them."""
    source = os.path.expanduser(flags.locally_fine_tuned_model_path or flags.pretrained_model)
    shape, given = {f"model.{key}" for key in SHAPE_KEYS} & keys.keys(), flags.given_keys()
    # A switch such as --use_moe brings its flags' defaults along.
    unconditional = {flag.key for flag in flags.flags.values() if not flag.needs}
    from_model = (shape & unconditional) - given.keys()
    found: Keys = dict.fromkeys(from_model)
    if flags.use_official_pretrained:
        changeable = ModelConfig().addition_keys | {"wait_k", "causal_encoder"}
        fixed = {key for key in shape if key.removeprefix("model.") not in changeable}
        for key in sorted(key for key in fixed - from_model if keys[key] is not None):
            flags.notices.append(
                f"{given.get(key, key)} has no effect, since the shape of {flags.pretrained_model} wins."
            )
        found |= dict.fromkeys(fixed)
    if os.path.isfile(source):
        found |= _missing_from_weights_file(flags)
    else:
        flags.unused("on a model that has its own token layout", "use_official_pretrained_tokenizer")
    if "tokenizer_name_or_path" in flags.given:
        found["data.tokenizer"] = flags.tokenizer_name_or_path
    loading = _loading(flags)
    weights_only = flags.use_official_pretrained or loading or flags.no_reload_optimizer_ctr_and_scheduler
    resumes = _is_resumable(Path(source)) and not weights_only
    if Path(source).resolve() == Path(model_path(flags)).resolve():
        if not resumes:
            raise UserError(
                f"{source} is both --pretrained_model and --model_path. To start anew from it, give another -m."
            )
        return found | _saved_shape(source, keys | found)
    if resumes:
        with open_model(source, quick=True) as stored:
            saved = stored.config
        wanted = [key for key in saved.addition_keys & set(SHAPE_KEYS) if (keys | found).get(f"model.{key}")]
        if added := [key for key in wanted if not getattr(saved, key)]:
            raise UserError(
                f"{source} has no model.{min(added)}, so give --no_reload_optimizer_ctr_and_scheduler too."
            )
        return found | {"run.resume_from": source}
    return found | loading | {"model.init_from": source, "loading.partial": not flags.use_official_pretrained}


def _is_resumable(path: Path) -> bool:
    return bool(CheckpointFolder.of_run(path).steps()) or is_checkpoint(path)


def _saved_shape(source: str, keys: Keys) -> Keys:
    """Return the saved model's shape keys that the flags leave unset, for a run that resumes in its own folder."""
    with open_model(source, quick=True) as stored:
        saved = {f"model.{key}": value for key, value in stored.config.stated_shape().items()}
    return {key: value for key, value in saved.items() if keys.get(key) is None}


def _missing_from_weights_file(flags: Flags) -> Keys:
    """Return the settings that a single weights file does not store."""
    if not flags.use_official_pretrained:
        fresh = _fresh(flags)
        return {
            "model.heads": flags.decoder_attention_heads,
            "model.encoder_heads": flags.encoder_attention_heads,
            **{key: fresh[key] for key in ("data.tokenizer", "model.token_layout") if key in fresh},
        }
    with open_model(flags.pretrained_model, quick=True) as published:
        names = ("heads", "encoder_heads", "scale_embedding", "activation", "token_layout")
        keys = {f"model.{name}": getattr(published.config, name) for name in names}
        return keys | {"data.tokenizer": str(published.path)}


def _loading(flags: Flags) -> Keys:
    old = flags.pretrained_tokenizer_name_or_path
    for name in ("remap_encoder", "remap_decoder"):
        remapped = pairs(flags, name)
        if len(dict(remapped)) < len(remapped):
            raise UserError(f"--{name} fills one layer twice.")
    if old and "tokenizer_name_or_path" not in flags.given:
        raise UserError("--pretrained_tokenizer_name_or_path needs the new one as --tokenizer_name_or_path.")
    parts = ("encoder", "decoder", "embeddings")
    keys = {
        "loading.layers": dict(pairs(flags, "remap_decoder")),
        "loading.encoder_layers": dict(pairs(flags, "remap_encoder")),
        "loading.fresh": [
            part for part in parts if getattr(flags, f"eliminate_{part}_before_initialization")
        ],
        "loading.new_tokenizer": bool(old),
        "loading.old_tokenizer": old,
    }
    return {key: value for key, value in keys.items() if value}
