"""Whether a config can run on a job's ranks and backend."""

import os
import shutil

from megalm.config import Config, DeepSpeedJson
from megalm.runtime.errors import UserError
from megalm.runtime.extras import check_extra
from megalm.training.run.axes import job_problems, model_problems
from megalm.training.run.fast_path import why_not_captured

_NEED_WHOLE_TENSORS = ("adafactor", "lamb", "muon", "adamw_rms")


def fit_layout(config: Config, ranks: int) -> Config:
    """Refuse what cannot run on `ranks`. Returns the config with the values of its DeepSpeed file."""
    if config.parallel.auto:
        raise UserError("parallel: auto is not supported here. Give the layout that `megalm plan` suggests.")
    for problem in job_problems(config, ranks):
        raise UserError(problem)
    data = ranks // config.parallel.replica_size
    if config.parallel.backend == "deepspeed":
        check_extra("deepspeed", "parallel.backend=deepspeed")
        config = DeepSpeedJson(config).merged(config, data)
        _check_deepspeed(config)
    if config.global_batch < data and not config.batch_varies:
        key = "train.global_tokens" if config.train.global_tokens else "train.global_batch"
        raise UserError(
            f"{key} gives a batch of {config.global_batch} example(s), fewer than the {data} data-parallel "
            "rank(s). Raise it, or use fewer ranks."
        )
    holders = data * config.parallel.context
    if config.parallel.backend == "fsdp" and holders % (config.fsdp.shard_size or 1):
        raise UserError(
            f"fsdp.shard_size ({config.fsdp.shard_size}) must divide the {holders} data-parallel rank(s)."
        )
    if not (config.model.init_from or config.run.resume_from):  # Or else the shape is not known yet.
        check_split(config)
    _check_extras(config)
    return config


def check_split(config: Config) -> None:
    for problem in model_problems(config):
        raise UserError(problem)
    if config.train.cuda_graphs is True and (obstacle := why_not_captured(config)):
        raise UserError(f"train.cuda_graphs cannot be used with {obstacle}. Set it to auto.")


def _has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None


def _check_deepspeed(config: Config) -> None:
    name, offload, zero = config.optim.name, config.deepspeed.offload, config.parallel.zero
    if name in _NEED_WHOLE_TENSORS:
        raise UserError(
            f"optim.name={name} works on whole matrices, and ZeRO hands it flat slices of them. Use "
            "parallel.backend=fsdp or ddp."
        )
    if offload == "all" and zero != 3:
        raise UserError(
            f"deepspeed.offload=all needs parallel.zero=3, not {zero}. Or offload the optimizer alone."
        )
    if config.train.compile is True and zero == 3:
        raise UserError(
            "train.compile does not work with parallel.zero=3. Use stage 2, or parallel.backend=fsdp."
        )
    if offload != "none" and name == "adamw" and not config.deepspeed.torch_adam and not _has_compiler():
        raise UserError(
            "deepspeed.offload builds DeepSpeed's CPU Adam, which needs a C++ compiler. Install g++, or "
            "set deepspeed.torch_adam=true."
        )


def _check_extras(config: Config) -> None:
    name, parallel, apex = config.optim.name, config.parallel, config.train.apex
    if name == "adamw_8bit" and (parallel.tensor > 1 or parallel.expert > 1 or parallel.backend != "ddp"):
        raise UserError(
            "optim.name=adamw_8bit rounds its state in blocks of a whole tensor, so sharding would change the "
            "run. It needs parallel.tensor=1, parallel.expert=1 and parallel.backend=ddp."
        )
    if name == "adamw_8bit" and config.shards_optimizer:
        raise UserError(
            "optim.name=adamw_8bit rounds its state in blocks of a whole tensor, so sharding it would change the run. "
            "Set parallel.shard_optimizer=auto."
        )
    if "adam" in apex and (name != "adamw" or config.offloads):
        raise UserError(
            "apex's FusedAdam needs optim.name=adamw, and no offload. Remove adam from train.apex."
        )
    if "layer_norm" in apex and not (config.model.bias and config.model.norm == "layer"):
        raise UserError(
            "apex's FusedLayerNorm is a LayerNorm, and always has a bias. Remove layer_norm from train.apex."
        )
    if config.train.compile is True and not _has_compiler():
        raise UserError("train.compile needs a C++ compiler. Install g++, or turn it off.")
    for package, wanted_by, wanted in (
        ("bitsandbytes", "optim.name=adamw_8bit", name == "adamw_8bit"),
        ("apex", "train.apex", apex),
        ("wandb", "wandb.project", config.wandb.project),
    ):
        if wanted:
            check_extra(package, wanted_by)
