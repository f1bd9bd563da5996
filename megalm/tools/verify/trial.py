"""The configs of verify's short runs: on the user's layout, in one process, and resumed."""

import math
from pathlib import Path
from typing import Any

from megalm.config import Config, DeepSpeedJson, ModelConfig, config_from_dict
from megalm.config.imports import sources_of_parts
from megalm.runtime.errors import UserError
from megalm.tasks import default_micro_batch
from megalm.training.run import check_split, fit_layout, set_up_afresh, with_whole_shape
from megalm.training.run.fast_path import overlaps_collectives

_EVAL_SAMPLES = 16
_HEAD_SIZE = 8
_LATENT_SIZE = 16
_SEQ_LEN = 64
_COUNT_LAYERS = (
    *(f"model.{prefix}{key}" for prefix in ("", "encoder_") for key in ("tying", "adaptor_tying")),
    *(
        "parallel.stage_layers",
        "loss.softmax_layers",
        "loss.parent",
        "model.train_only",
        "model.full_attention_layers",
    ),
)


def changed(config: Config, without: tuple[str, ...] = (), **sections: dict[str, Any]) -> Config:
    """Return `config` with the keys in `sections` replaced, and the sections in `without` reset to their defaults."""
    values = {
        name: keys for name, keys in config.model_dump(exclude_unset=True).items() if name not in without
    }
    return config_from_dict(
        {name: values.get(name, {}) | sections.get(name, {}) for name in values | sections}
    )


def trial_config(config: Config, ranks: int, steps: int, *, shrink: bool, tokenizer: Path) -> Config:
    """Prepare the data, and return a config for the first `steps` in fp32 that writes only to its run folder.

    With `shrink`, a pretrained model is no longer loaded, so its tokenizer is saved in the folder `tokenizer`.
    """
    if not config.data.trains:
        raise UserError("The config has no training data, so there is no run to verify.")
    config = fit_layout(
        config.replace("train", micro_batch=None) if config.train.micro_batch == "auto" else config, ranks
    )
    if config.parallel.tensor > 1:  # As on GPUs and at the full size, whatever the trial runs on.
        replicas = ranks // config.parallel.replica_size
        share = default_micro_batch(config.global_batch, replicas, config.parallel.pipeline)
        overlaps = overlaps_collectives(config, config.micro_batch() or share, on_gpu=True)
        config = config.replace("parallel", overlap=True) if overlaps else config
    imports = [*config.run.imports, *sources_of_parts()]  # For the reference, which runs in a new process.
    config = changed(
        config,
        ("fp16", "checkpoint", "evals", "wandb", "guard"),
        run={
            "resume_from": None,
            "start_step": 0,
            "time_limit": None,
            "allow_changes": [],
            "imports": imports,
        },
        model={"init_from": config.run.resume_from or config.model.init_from},
        train={
            "precision": "fp32",
            "tf32": False,
            "exact": True,
            "compile": config.train.compile is True,
            "cuda_graphs": False,  # A replay would skip the hooks that watch each layer's output.
            "patience": 0,
            "skip_steps": [],
            "histogram_every": 0,
        },
        deepspeed={"ignore": DeepSpeedJson(config).keys_of_the_run},
        checkpoint={"keep_last": 0, "keep_best": False, "background": False},
        guard={"max_rollbacks": 0},
    )
    if shrink:
        if config.model.init_from:
            set_up_afresh(config).corpora.tokenizer.save(tokenizer)
            config = changed(
                with_whole_shape(config),
                data={"tokenizer": str(tokenizer), "train_tokenizer": None, "tokenizer_text": []},
            )
        check_split(config := with_whole_shape(config))  # Or the small model would hide it.
    try:
        setup = set_up_afresh(config := _shrunk(config, ranks) if shrink else config)
    except UserError as error:
        raise UserError(f"{'With the small model of --shrink: ' * shrink}{error}") from None
    length = {"steps": max(setup.steps, steps + 1), "tokens": None, "epochs": None, "stop_at": steps}
    evaluation = {"eval_every": steps * bool(setup.corpora.valid), "eval_samples": _EVAL_SAMPLES}
    return changed(config, train={**length, **evaluation, "save_every": steps // 2})


def _shrunk(config: Config, ranks: int) -> Config:
    """Return a small model with the same heads, experts and options, so that the layout shards it the same way."""
    model, parallel = config.model, config.parallel
    width = _HEAD_SIZE * math.lcm(model.heads, model.encoder.heads, model.adaptor_kronecker or 1)
    inner = math.lcm(width, model.ffn_gates or 1)
    length = min(config.data.seq_len, math.lcm(_SEQ_LEN, parallel.sequence_shards))
    depth = model.total_layers if any(map(config.is_changed, _COUNT_LAYERS)) else max(2, parallel.stage_count)
    sizes: dict[str, Any] = {
        "hidden": width,
        "head_size": _HEAD_SIZE,
        "ffn_hidden": 2 * inner,
        "layers": min(model.layers, depth),
    }
    if model.has_encoder:
        sizes |= {"encoder_layers": min(model.encoder.layers, depth), "encoder_ffn_hidden": 2 * inner}
    if model.experts:
        sizes |= _small_experts(model, sizes["layers"], parallel.tensor)
    sizes |= _small_attention(model)
    sizes |= {
        key: min(getattr(model, key), length) for key in ("memory", "attention_span") if getattr(model, key)
    }
    # The small model keeps a window that matters, a layer without one, and a layer without RoPE.
    if model.sliding_window:
        sizes["sliding_window"] = min(model.sliding_window, max(1, length // 2))
    for key in ("full_attention_every", "no_rope_every"):
        if 0 < (getattr(model, key) or 0) <= model.layers:
            sizes[key] = min(getattr(model, key), sizes["layers"])
    if model.positions == "rotary":
        sizes["rotary_fraction"] = 1.0 if model.rotary_fraction == 1 else 0.5
    sizes |= {
        "embedding_rank": min(model.embedding_rank, width),
        "rotary_width": None,
        "max_positions": length,
        "init_from": None,
    }
    batch = min(config.global_batch, 2 * ranks // parallel.tensor // parallel.context)
    by_samples = {"global_batch": batch, "global_tokens": None}
    train = {"global_tokens": batch * length} if config.batch_varies else by_samples
    return changed(
        config,
        ("loading",),
        model=sizes,
        data={"seq_len": length, "eval_seq_len": None},
        train={**train, "micro_batch": 1, "micro_tokens": None},
        optim={"warmup_steps": min(config.optim.warmup_steps, 1)},
    )


def _small_experts(model: ModelConfig, layers: int, tensor: int) -> dict[str, Any]:
    """The experts are narrow, because there may be hundreds. A model that has dense layers keeps one."""
    inner = math.lcm(_HEAD_SIZE * tensor, model.ffn_gates or 1)
    sizes: dict[str, Any] = {"expert_hidden": inner}
    if model.shared_expert_hidden:
        sizes["shared_expert_hidden"] = 2 * inner
    if layers < model.layers and not all(model.has_experts):
        sizes |= {"first_dense_layers": 1, "dense_layers": []}
    return sizes


def _small_attention(model: ModelConfig) -> dict[str, Any]:
    """The sizes of MLA and of linear attention. MLA's values stay narrower than its keys, if they were."""
    sizes: dict[str, Any] = {}
    if model.kv_lora_rank:
        sizes |= {
            "kv_lora_rank": min(model.kv_lora_rank, _LATENT_SIZE),
            "q_lora_rank": model.q_lora_rank and min(model.q_lora_rank, _LATENT_SIZE),
            "rope_head_size": _HEAD_SIZE // 2,
            "value_head_size": _HEAD_SIZE // 2 if model.value_width < model.head_width else _HEAD_SIZE,
        }
    if model.linear_attention:
        sizes |= {"linear_key_size": _HEAD_SIZE, "linear_value_size": _HEAD_SIZE}
    return sizes


def in_one_process(config: Config, ranks: int) -> Config:
    """Return the config of the single-process reference run. Its micro-batches are no larger than a rank's."""
    share = -(-config.global_batch * config.parallel.replica_size // ranks)
    size = {} if config.micro_batch() or config.batch_varies else {"micro_batch": share}
    return changed(config, ("parallel", "fsdp", "deepspeed"), train={"compile": False, **size})


def resumed(config: Config, checkpoint: Path) -> Config:
    """Return a config that resumes from `checkpoint`, and saves again before its first step."""
    return changed(
        config,
        ("loading",),
        run={"resume_from": str(checkpoint)},
        model={"init_from": None},
        checkpoint={"at_start": True},
    )
