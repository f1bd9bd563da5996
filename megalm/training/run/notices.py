"""Settings that a run will not act on, which the user is told at its start."""

from collections.abc import Iterator

import torch

from megalm.config import Config
from megalm.corpora import Corpora

_KEYS_OF_AXES = {
    "tensor": ("sequence", "overlap"),
    "pipeline": ("interleave", "stage_layers", "schedule"),
    "context": ("context_all_gather",),
}


def unused_settings(config: Config, corpora: Corpora, steps: int) -> Iterator[str]:
    if config.train.eval_every and not corpora.valid:
        valid = "valid_mono or data.valid_parallel" if config.model.has_encoder else "valid"
        yield f"There is no data.{valid}, and no share for it in data.split, so nothing is validated."
    for needed, (is_present, keys) in _requirements(config).items():
        for key in keys.split():
            if config.is_changed(key) and not is_present:
                yield f"{key} has no effect without {needed}."
    yield from _overridden_settings(config)
    if not config.train.save_every:
        yield "train.save_every is 0, so the trained model is saved only if the job is stopped early."
    if config.optim.warmup_steps > steps:
        yield f"The run ends at step {steps}, before its warm-up does."


def _requirements(config: Config) -> dict[str, tuple[object, str]]:
    """For each thing that some keys need: whether the config has it, and those keys."""
    data, optim, policy = config.data, config.optim, config.noise.parallel_sources
    has_mono = data.mono or data.valid_mono
    masked_pairs = [p for p in data.parallel if policy == "always" or (policy != "never" and p.from_ == p.to)]
    mono_keys = "data.max_words data.windows noise.documents "
    if config.model.has_encoder:
        mono_keys += (
            "data.skip_bad_records data.document data.format data.text_key data.delimiter data.quotes"
        )
    pair_keys = "data.max_source_words data.max_target_words noise.parallel_sources "
    pair_keys += "translate.metrics translate.batch translate.bleu_tokenizer translate.lowercase"
    noise_keys = "noise.objective noise.ratio noise.span_mean noise.future"
    packs_documents = config.samples != "document"
    ramps_up = optim.warmup_steps and optim.warmup == "linear" and optim.warmup_from <= optim.lr
    recomputes = config.train.recompute is True or config.deepspeed.recompute
    return {
        "both data.mono and data.parallel": (data.mono and data.parallel, "data.parallel_share"),
        "data.order=bucketed": (data.order == "bucketed", "data.buckets"),
        "data.split": (data.split, "data.split_by"),
        "data.windows": (data.windows, "data.window_delimiter"),
        "several documents in a sample": (packs_documents, "data.reset_positions data.reset_attention"),
        "monolingual data": (has_mono, mono_keys),
        "text to mask": (has_mono or masked_pairs, noise_keys),
        "parallel data": (data.parallel or data.valid_parallel, pair_keys),
        "optim.warmup_steps": (optim.warmup_steps, "optim.warmup"),
        "a linear warm-up that reaches it": (ramps_up, "optim.warmup_from"),
        "model.rotary_stretch": (config.model.rotary_stretch != 1, "model.rotary_original_positions"),
        "evals.tasks": (config.evals.tasks, "evals.every evals.num_fewshot evals.limit evals.batch"),
        "a harness task in evals.tasks": (config.evals.harness_tasks, "evals.include_path"),
        "guard.spike": (config.guard.spike, "guard.spike_window"),
        "full recomputation": (recomputes, "train.recompute_layers"),
        "deepspeed.offload": (config.offloads, "deepspeed.torch_adam"),
    }


def _overridden_settings(config: Config) -> Iterator[str]:
    """The settings that another key's value, or the lack of a GPU, makes pointless."""
    train, parallel, model, data = config.train, config.parallel, config.model, config.data
    backend, scaling = parallel.backend, config.fp16.changed()
    if config.is_changed("model.init_std") and model.init not in ("scaled", "normal"):
        yield f"model.init_std reaches only the modules that options add, since model.init is {model.init}."
    if scaling and train.precision != "fp16":
        yield f"The fp16 section has no effect, since train.precision is {train.precision}."
    if config.fp16.loss_scale and len(scaling) > 1:
        yield "fp16.loss_scale fixes the scale, so the other fp16 keys have no effect."
    yield from unused_layout_settings(config)
    if backend == "deepspeed" and train.histogram_every:
        yield "DeepSpeed keeps no gradients, so the histograms are of the weights alone."
    if data.shuffle_stream and config.samples != "stream":
        yield f"data.shuffle_stream has no effect on {config.samples} samples, which are always shuffled."
    if data.reset_positions and model.positions.startswith(("alibi", "buckets", "relative", "none")):
        yield f"data.reset_positions changes only the loss mask, since model.positions is {model.positions}."
    if train.tf32 and not (train.precision == "fp32" and torch.cuda.is_available()):
        yield "train.tf32 has no effect, since train.precision is not fp32 or there is no GPU."
    if train.cuda_graphs is True and not torch.cuda.is_available():
        yield "train.cuda_graphs has no effect, since there is no GPU."


def unused_layout_settings(config: Config) -> Iterator[str]:
    """The settings of a backend or a parallel axis that the job does not use."""
    parallel, backend = config.parallel, config.parallel.backend
    if backend != "fsdp" and config.fsdp.changed():
        yield f"The fsdp section has no effect, since parallel.backend is {backend}."
    if backend != "deepspeed" and (parallel.zero != 2 or config.deepspeed.changed()):
        yield f"parallel.zero and the deepspeed section have no effect, since parallel.backend is {backend}."
    if backend != "ddp" and parallel.shard_optimizer is False:
        yield f"parallel.shard_optimizer has no effect, since parallel.backend={backend} always shards the optimizer."
    for axis, keys in _KEYS_OF_AXES.items():
        for key in keys if getattr(parallel, axis) == 1 else ():
            if parallel.changed(key):
                yield f"parallel.{key} has no effect, since parallel.{axis} is 1."
