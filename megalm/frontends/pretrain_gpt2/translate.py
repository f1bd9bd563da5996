"""From the flags to a megalm config."""

import os
from pathlib import Path

from megalm.config import SHAPE_KEYS, Config, DeepSpeedJson, config_from_dict, nested
from megalm.convert import find_iteration, open_model
from megalm.frontends.flags import Flags, Keys
from megalm.frontends.pretrain_gpt2.data import data_keys, tokenizer_name
from megalm.frontends.pretrain_gpt2.runs import Start, find_model, find_start
from megalm.runtime.errors import UserError
from megalm.runtime.extras import check_extra

GENERATION_FLAGS = ("temperature", "top_k", "top_p", "out_seq_length")
_TOKENIZER_FLAGS = {"tokenizer_type", "tokenizer_path", "tokenizer_model_type", "hierarchical"}
_TOKENIZERS_OF_A_FILE = ("SentencePieceTokenizer", "ChineseSPTokenizer")
_TRAINING_FLAGS = """save save_interval train_iters lr lr_decay_style lr_decay_iters warmup weight_decay clip_grad
    finetune eval_iters eval_interval valid_data exit_interval log_interval"""
_BATCH_IN_JSON = ["train_batch_size", "gradient_accumulation_steps"]


def translate(flags: Flags, ranks: int) -> Config:
    """Build the config for a job with `ranks` ranks. Warnings for the user are added to `flags.notices`."""
    flags.unused("in training", *GENERATION_FLAGS)
    trains, tests = flags.train_data, flags.test_data
    if flags.use_npy_data_loader:
        trains, tests = flags.train_data_path, flags.test_data_path
    if not trains and not (flags.load and tests):
        raise UserError("A config needs --train-data to train, or --load and --test-data to score.")
    if not trains:
        flags.unused("in scoring", *_TRAINING_FLAGS.split())
    flags.require_positive("lr_decay_iters")
    if os.path.isfile(os.path.expanduser(flags.summary_dir)):
        raise UserError(f"--summary-dir is {flags.summary_dir}, which is a file.")
    start = find_start(flags) if trains else Start(Path(flags.summary_dir, "runs"), None, find_model(flags))
    keys = flags.keys() | data_keys(flags, start.saved.data if start.saved else None)
    replicas = max(1, ranks // max(1, flags.model_parallel_size))
    _fit_model(keys, flags, start)
    keys |= _samples(flags) | _saving(flags, start) | _backend(flags)
    keys |= {"train.precision": "fp16" if flags.fp16 else "fp32", "optim.betas": [0.9, 0.999]}
    keys["train.global_batch"] = flags.batch_size * replicas
    from_json = _from_json(keys, flags, replicas)
    keys |= from_json
    if "optim.schedule" not in from_json:
        keys |= _schedule(flags, start, keys["optim.lr"])
    if start.saved and (batch := start.saved.global_batch) != keys["train.global_batch"]:
        flags.notices.append(
            f"The run keeps its global batch of {batch}, in place of {keys['train.global_batch']}."
        )
        keys |= {"train.global_batch": batch, "deepspeed.ignore": _BATCH_IN_JSON if from_json else []}
    eval_batch = flags.eval_batch_size * replicas if flags.eval_batch_size else keys["train.global_batch"]
    if flags.eval_iters:
        keys["train.eval_samples"] = flags.eval_iters * eval_batch
    else:
        keys["train.eval_every"] = 0
    return config_from_dict(nested(keys), flags.set or ())


def stated_shape(flags: Flags) -> Keys:
    """Return the model settings that an mp_rank checkpoint does not store, and that the flags must supply."""
    shape = {"norm_eps": flags.layernorm_epsilon}
    if flags.transformer_xl:
        return shape | {"memory": flags.mem_length, "attention_span": flags.seq_length}
    return shape | {"heads": flags.num_attention_heads}


def check_older(flags: Flags, model: str) -> None:
    """Check an mp_rank checkpoint's architecture, and warn where a flag's default fills in a missing setting."""
    with open_model(model, shape={"heads": 1}) as stored:
        if (stored.config.arch == "transformer_xl") != flags.transformer_xl:
            raise UserError(
                f"{model} holds a {stored.config.arch}. Give --transformer-xl for a transformer_xl alone."
            )
    for name in ("mem_length", "seq_length") if flags.transformer_xl else ("num_attention_heads",):
        if name not in flags.given:
            flag = flags.flags[name]
            flags.notices.append(
                f"{model} does not tell its {flag.name}, so {flag.default} is taken. Check that."
            )


def is_older_checkpoint(model: str | None) -> bool:
    return bool(model and Path(model).is_dir() and find_iteration(Path(model)))


def _has_tokenizer(model: str) -> bool:
    with open_model(model, quick=True) as stored:
        return stored.tokenizer is not None


def stated_tokenizer(flags: Flags, model: str | None, *, generating: bool = False) -> str | None:
    """The tokenizer that the flags name, or None for that of the loaded `model`.

    Flags that give a kind and no file also mean the model's own, since the file that it was made from may be gone.
    """
    if model is None or is_older_checkpoint(model):
        return tokenizer_name(flags)
    if not (given := _TOKENIZER_FLAGS & flags.given.keys()):
        return None
    may_mean_its_own = generating or flags.tokenizer_type in _TOKENIZERS_OF_A_FILE
    if may_mean_its_own and "tokenizer_path" not in given and _has_tokenizer(model):
        flags.unused("without --tokenizer-path, since the model has its own tokenizer", *sorted(given))
        return None
    return tokenizer_name(flags)


def _fit_model(keys: Keys, flags: Flags, start: Start) -> None:
    """A loaded model supplies the shape and the tokenizer, where no flag is given for them."""
    older = is_older_checkpoint(start.init_from)
    loads = bool(start.saved or start.init_from)
    if loads:
        for key in {f"model.{key}" for key in SHAPE_KEYS} & keys.keys() - flags.given_keys().keys():
            del keys[key]
    if flags.transformer_xl:
        flags.unused("with --transformer-xl", "max_position_embeddings")
        keys.pop("model.max_positions", None)
        keys["model.arch"] = "transformer_xl"
    elif not loads:
        flags.unused("without --transformer-xl", "mem_length")
        del keys["model.memory"]
    if start.saved:
        saved = start.saved.model.stated_shape()
        keys.update({f"model.{key}": value for key, value in saved.items()} | keys)
    elif older:
        check_older(flags, start.init_from or "")
        keys.update({f"model.{key}": value for key, value in stated_shape(flags).items()})
    if keys.get("model.arch") != "transformer_xl" and start.saved and keys.pop("model.memory", None):
        flags.unused("without --transformer-xl", "mem_length")
    keys["data.tokenizer"] = stated_tokenizer(flags, start.loaded)


def _samples(flags: Flags) -> Keys:
    streams = flags.transformer_xl or flags.xl_dataset
    if streams:
        flags.unused("on a stream", "sample_one_document")
    else:
        flags.unused("without --xl-dataset: these samples are always shuffled", "shuffle")
    kind = "stream" if streams else "document" if flags.sample_one_document else None
    return {
        "data.samples": kind,
        "data.shuffle_stream": streams and flags.shuffle,
        "data.mask_eod_loss": True,
    }


def _saving(flags: Flags, start: Start) -> Keys:
    def named(**wanted: bool) -> list[str]:
        return [name for name, on in wanted.items() if on]

    keys: Keys = {
        "run.dir": str(start.folder),
        "run.resume_from": start.resume_from and str(start.resume_from),
        "model.init_from": start.init_from,
        "checkpoint.load_in_turn": True,
        "checkpoint.keep_last": 0,
        "checkpoint.skip_saving": named(optimizer=flags.no_save_optim, generators=flags.no_save_rng),
    }
    if start.init_from and (step := start.saved.run.start_step if start.saved else start.step):
        keys["run.start_step"] = step
        if not start.saved:
            flags.notices.append(
                f"The mp_rank files give the weights and iteration {step}. AdamW starts with no state."
            )
    if start.init_from and start.saved:
        flags.notices.append(
            f"{start.folder} has taken the weights of {start.init_from} before, and goes on with its own."
        )
    # When its command is run again, a fine-tuning run or a branch resumes with all of its own state.
    resumes_branch = start.resume_from and start.saved and start.saved.run.dir == str(start.folder)
    if not flags.finetune and not resumes_branch:
        skipped = named(
            optimizer=flags.no_load_optim, schedule=flags.no_load_lr_scheduler, generators=flags.no_load_rng
        )
        keys["checkpoint.skip_loading"] = skipped
        keys["run.allow_changes"] = ["optim"] if flags.no_load_lr_scheduler else []
    if not flags.save:
        flags.unused("without --save", "save_interval")
        keys["train.save_every"] = 0
    if flags.exit_interval is not None:
        flags.require_positive("exit_interval")
        keys["train.stop_at"] = (start.step // flags.exit_interval + 1) * flags.exit_interval
    return keys


def _backend(flags: Flags) -> Keys:
    recompute = flags.checkpoint_activations
    if not recompute:
        flags.unused("without --checkpoint-activations", "deepspeed_activation_checkpointing")
    if not (flags.cpu_optimizer and flags.deepspeed):
        flags.unused("without --cpu-optimizer and --deepspeed", "cpu_torch_adam")
    if not flags.deepspeed:
        flags.unused("without --deepspeed", "deepspeed_config")
        if recompute:
            flags.unused("without --deepspeed", "deepspeed_activation_checkpointing")
        offload = {"parallel.backend": "fsdp", "fsdp.offload": True} if flags.cpu_optimizer else {}
        return {"train.recompute": recompute, **offload}
    check_extra("deepspeed", "--deepspeed")
    by_deepspeed = recompute and flags.deepspeed_activation_checkpointing
    keys = {"parallel.backend": "deepspeed", "parallel.zero": 1, "deepspeed.config": flags.deepspeed_config}
    if flags.cpu_optimizer:
        keys |= {"deepspeed.offload": "optimizer", "deepspeed.torch_adam": flags.cpu_torch_adam}
    return {**keys, "deepspeed.recompute": by_deepspeed, "train.recompute": recompute and not by_deepspeed}


def _from_json(keys: Keys, flags: Flags, replicas: int) -> Keys:
    """Return the config keys that the DeepSpeed file sets, including the batch size that follows from it."""
    if not keys.get("deepspeed.config"):
        return {}
    minimal = {"run.dir": "-", "data.train": "-", "train.steps": 1, "parallel.backend": "deepspeed"}
    minimal["deepspeed.config"] = keys["deepspeed.config"]

    def stated(more: Keys) -> Keys:
        bare = config_from_dict(nested(minimal | more))
        sections = DeepSpeedJson(bare).merged(bare, replicas).model_dump(exclude_unset=True)
        found = {
            f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()
        }
        return {key: value for key, value in found.items() if key not in minimal}

    found = stated({})
    if "train.global_batch" not in found:  # It may still give the accumulation.
        found = stated({"train.micro_batch": flags.batch_size})
    elif "train.micro_batch" not in found:
        found["train.micro_batch"] = flags.batch_size
    for key, flag in flags.given_keys().items():
        if key in found and found[key] != keys.get(key):
            flags.notices.append(
                f"{flag} gives way to {flags.deepspeed_config}, which sets {key} to {found[key]}."
            )
    if "optim.schedule" in found:
        flags.unused(
            f"beside the scheduler of {flags.deepspeed_config}", "warmup", "lr_decay_iters", "lr_decay_ratio"
        )
    return found


def _schedule(flags: Flags, start: Start, peak: float) -> Keys:
    style, length = flags.lr_decay_style, flags.lr_decay_iters or flags.train_iters
    warmup = round(flags.warmup * length, 9)
    if style == "constant" and 0 < warmup < 1:
        warmup = 0  # Step 1 has the peak either way. Under the other styles the fraction shifts the decay.
    keys: Keys = {}
    if (saved := start.saved) and not flags.no_load_lr_scheduler:
        if warmup != saved.optim.warmup_steps:  # A run that is made longer must not warm up again.
            warmup = saved.optim.warmup_steps
            flags.notices.append(
                f"The warm-up stays at the saved {warmup:g} updates. --no-load-lr-scheduler starts anew."
            )
        keys["run.allow_changes"] = ["optim.decay_steps"]
    keys["optim.warmup_steps"] = warmup
    if style != "constant":
        keys["optim.decay_steps"] = warmup + length
    if style in ("cosine", "exponential"):
        keys["optim.min_lr"] = flags.lr_decay_ratio * peak
    else:
        flags.unused(f"with the {style} schedule", "lr_decay_ratio")
    return keys
