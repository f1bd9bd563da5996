"""Settings that a run will not act on, which the user is told at its start."""

import torch

from megalm.config import Config
from megalm.corpora import Corpora


def unused_settings(config: Config, corpora: Corpora, steps: int) -> list[str]:
    train, scaling = config.train, config.fp16.model_dump(exclude_defaults=True)
    backend, data, policy = config.parallel.backend, config.data, config.noise.parallel_sources
    valid = "valid_mono or data.valid_parallel" if config.model.has_encoder else "valid"
    masked_pairs = [p for p in data.parallel if policy == "always" or (policy != "never" and p.from_ == p.to)]
    parallel, model, optim = config.parallel, config.model, config.optim
    masks = data.mono or data.valid_mono or masked_pairs
    conditions = {
        f"There is no data.{valid}, and no share for it in data.split, so nothing is validated.": (
            train.eval_every and not corpora.valid
        ),
        **{
            f"{key} has no effect without {needed}.": config.is_changed(key) and not present
            for keys, needed, present in (
                ("data.parallel_share", "both data.mono and data.parallel", data.mono and data.parallel),
                ("data.buckets", "data.order=bucketed", data.order == "bucketed"),
                ("optim.warmup", "optim.warmup_steps", optim.warmup_steps),
                (
                    "optim.warmup_from",
                    "a linear warm-up that reaches it",
                    optim.warmup_steps and optim.warmup == "linear" and optim.warmup_from <= optim.lr,
                ),
                ("model.rotary_original_positions", "model.rotary_stretch", model.rotary_stretch != 1),
                ("guard.spike_window", "guard.spike", config.guard.spike),
                (
                    "data.reset_positions data.reset_attention",
                    "several documents in a sample",
                    config.samples != "document",
                ),
                ("data.window_delimiter", "data.windows", data.windows),
                (
                    "data.max_words data.windows noise.documents"
                    + " data.skip_bad_records data.document data.format data.text_key data.delimiter data.quotes"
                    * model.has_encoder,
                    "monolingual data",
                    data.mono or data.valid_mono,
                ),
                ("noise.objective noise.ratio noise.span_mean noise.future", "text to mask", masks),
                (
                    "data.max_source_words data.max_target_words noise.parallel_sources"
                    " translate.metrics translate.batch translate.bleu_tokenizer translate.lowercase",
                    "parallel data",
                    data.parallel or data.valid_parallel,
                ),
            )
            for key in keys.split()
        },
        f"model.init_std reaches only the modules that options add, since model.init is {model.init}.": (
            config.is_changed("model.init_std") and model.init not in ("scaled", "normal")
        ),
        f"The fp16 section has no effect, since train.precision is {train.precision}.": (
            scaling and train.precision != "fp16"
        ),
        "fp16.loss_scale fixes the scale, so the other fp16 keys have no effect.": (
            config.fp16.loss_scale and len(scaling) > 1
        ),
        "data.split_by has no effect without data.split.": config.data.split_by != "tokens"
        and not config.data.split,
        f"The fsdp section has no effect, since parallel.backend is {backend}.": (
            backend != "fsdp" and config.fsdp.model_dump(exclude_defaults=True)
        ),
        f"parallel.zero and the deepspeed section have no effect, since parallel.backend is {backend}.": (
            backend != "deepspeed"
            and (config.parallel.zero != 2 or config.deepspeed.model_dump(exclude_defaults=True))
        ),
        f"data.shuffle_stream has no effect on {config.samples} samples, which are always shuffled.": (
            config.data.shuffle_stream and config.samples != "stream"
        ),
        f"data.reset_positions changes only the loss mask, since model.positions is {config.model.positions}.": (
            config.data.reset_positions
            and config.model.positions.startswith(("alibi", "buckets", "relative", "none"))
        ),
        "train.recompute_layers has no effect without full recomputation.": (
            train.recompute_layers > 1 and not (train.recompute is True or config.deepspeed.recompute)
        ),
        "parallel.sequence has no effect, since parallel.tensor is 1.": parallel.sequence
        and parallel.tensor == 1,
        "parallel.interleave and parallel.stage_layers have no effect, since parallel.pipeline is 1.": (
            parallel.pipeline == 1 and parallel.changed("interleave", "stage_layers")
        ),
        "deepspeed.torch_adam has no effect without deepspeed.offload.": (
            config.deepspeed.torch_adam and not config.offloads
        ),
        "train.tf32 has no effect, since train.precision is not fp32 or there is no GPU.": (
            train.tf32 and not (train.precision == "fp32" and torch.cuda.is_available())
        ),
        "train.cuda_graphs has no effect, since there is no GPU.": (
            train.cuda_graphs is True and not torch.cuda.is_available()
        ),
        f"parallel.shard_optimizer has no effect, since parallel.backend={backend} always shards the optimizer.": (
            parallel.shard_optimizer is False and backend != "ddp"
        ),
        "DeepSpeed keeps no gradients, so the histograms are of the weights alone.": train.histogram_every
        and backend == "deepspeed",
        "train.save_every is 0, so the trained model is saved only if the job is stopped early.": not train.save_every,
        f"The run ends at step {steps}, before its warm-up does.": config.optim.warmup_steps > steps,
    }
    return [notice for notice, holds in conditions.items() if holds]
