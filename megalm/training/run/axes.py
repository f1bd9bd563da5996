"""What the sequence, pipeline, context and expert axes require of a config. docs/parallelism.md has the table."""

from collections.abc import Iterator

from data_utils.errors import suggest
from megalm.config import Config
from megalm.training.run.limits import refusals
from megalm.training.run.wrapped import wrapped_problems


def job_problems(config: Config, ranks: int) -> Iterator[str]:
    """The problems of the layout that need no knowledge of the model."""
    parallel = config.parallel
    sizes = {key: size for key in ("tensor", "pipeline", "context") if (size := getattr(parallel, key)) > 1}
    if ranks % (size := parallel.replica_size):
        keys = " x ".join(f"parallel.{key}" for key in sizes)
        enough = suggest("{}", "nproc", size, otherwise=f"{size} ranks")
        yield (
            f"{keys} is {size}, which does not divide the {ranks} rank(s) of this job. "
            f"Start it with {enough} or a multiple, or change {'one of them' if len(sizes) > 1 else keys}."
        )
    elif (holders := ranks // size * parallel.context) % parallel.expert:
        kinds = "data- and context-parallel" if parallel.context > 1 else "data-parallel"
        yield f"parallel.expert ({parallel.expert}) must divide the {holders} {kinds} rank(s)."
    for axis in ("pipeline", "expert"):
        if getattr(parallel, axis) > 1 and parallel.backend == "deepspeed":
            yield (
                f"parallel.{axis} cannot be used with DeepSpeed, whose engine wants all its ranks to train the same "
                "tensors in one backward pass. Use parallel.backend=fsdp, which shards the same state."
            )
    if parallel.pipeline > 1 and parallel.schedule == "zero_bubble" and parallel.backend == "fsdp":
        yield (
            "parallel.schedule=zero_bubble postpones the weights' gradients, and FSDP reduces them at the end of each "
            "backward pass. Use parallel.backend=ddp, which shards the optimizer, or parallel.schedule=1f1b."
        )
    if parallel.context > 1 and parallel.context % (parallel.context_all_gather or 1):
        yield (
            f"parallel.context_all_gather ({parallel.context_all_gather}) must divide parallel.context "
            f"({parallel.context})."
        )
    if parallel.expert > 1 and config.offloads:
        yield "parallel.expert keeps each rank's experts on its device, so it cannot be used with fsdp.offload."
    if parallel.sequence_ranks > 1 and parallel.backend == "deepspeed" and config.deepspeed.recompute:
        yield (
            "deepspeed.recompute takes a tensor group's states to be equal, and parallel.sequence splits them. "
            "Use train.recompute."
        )


def model_problems(config: Config) -> Iterator[str]:
    parallel, model = config.parallel, config.model
    if model.is_wrapped:
        yield from wrapped_problems(config)
    if problem := model.split_problem(parallel.tensor):
        yield f"parallel.tensor {problem}"
    yield from refusals(config)
    for key in ("seq_len", "eval_seq_len"):
        if (length := getattr(config.data, key) or 0) % (shards := parallel.sequence_shards):
            sizes = {"parallel.sequence": parallel.sequence_ranks, "parallel.context": parallel.context}
            axes = " and ".join(axis for axis, size in sizes.items() if size > 1)
            yield f"With {axes}, each sequence is cut in {shards}, which must divide data.{key} ({length})."
    yield from _context_problems(config)
    if parallel.pipeline > 1:
        stages, layers, given = parallel.stage_count, model.total_layers, parallel.stage_layers
        keys = "parallel.pipeline x parallel.interleave" if parallel.interleave > 1 else "parallel.pipeline"
        if stages > layers:
            yield f"{keys} makes {stages} stages, and the model has only {layers} layer(s)."
        elif given and (len(given), sum(given)) != (stages, layers):
            yield f"parallel.stage_layers must be {stages} numbers, one a stage, that add up to {layers} layers."
    if parallel.expert > 1 and (model.experts or 1) % parallel.expert:
        yield f"parallel.expert ({parallel.expert}) must divide model.experts, which is {model.experts}."


def _context_problems(config: Config) -> Iterator[str]:
    """The all-to-all needs a head for each rank. The all-gather takes any number, but only in a causal decoder."""
    parallel, model = config.parallel, config.model
    gathering = parallel.all_gather_ranks(model.heads)
    obstacle = why_not_all_gathered(config) if gathering > 1 else None
    if obstacle and parallel.context_all_gather:
        yield f"parallel.context_all_gather cannot be used with {obstacle}. Remove it."
    ranks, keys = parallel.tensor * parallel.context, "parallel.tensor x parallel.context"
    if gathering > 1 and not obstacle:
        ranks, keys = ranks // gathering, f"{keys} / parallel.context_all_gather"
    counts = {"heads": model.heads, "encoder_heads": model.encoder.heads}
    if model.linear_attention:
        counts["linear_key_heads"] = model.linear_sizes.key_heads
    for key, heads in counts.items():
        if heads % ranks:
            because = f" All-gathering the keys instead does not work with {obstacle}." if obstacle else ""
            yield f"{keys} ({ranks}) must divide model.{key} ({heads}).{because}"


def why_not_all_gathered(config: Config) -> str | None:
    """What keeps the all-gather form of context parallelism from running this config, if anything does."""
    model = config.model
    obstacles = {
        "an encoder-decoder, whose attention is not all causal": model.has_encoder,
        "linear attention, whose state runs through the whole sequence": model.linear_attention,
        f"model.positions={model.positions}, whose bias covers every pair of tokens": model.positions.startswith(
            ("alibi", "buckets", "relative")
        ),
        "data.samples=stream, whose mask covers every pair of tokens": config.samples == "stream",
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)
