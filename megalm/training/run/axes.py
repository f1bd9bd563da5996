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
    counts = {"heads": model.heads, "encoder_heads": model.encoder.heads}
    if model.linear_attention:
        counts["linear_key_heads"] = model.linear_sizes.key_heads
    for key, heads in counts.items():
        if heads % (ranks := parallel.tensor * parallel.context):
            yield f"parallel.tensor x parallel.context ({ranks}) must divide model.{key} ({heads})."
    if parallel.pipeline > 1:
        stages, layers, given = parallel.stage_count, model.total_layers, parallel.stage_layers
        keys = "parallel.pipeline x parallel.interleave" if parallel.interleave > 1 else "parallel.pipeline"
        if stages > layers:
            yield f"{keys} makes {stages} stages, and the model has only {layers} layer(s)."
        elif given and (len(given), sum(given)) != (stages, layers):
            yield f"parallel.stage_layers must be {stages} numbers, one a stage, that add up to {layers} layers."
    if parallel.expert > 1 and (model.experts or 1) % parallel.expert:
        yield f"parallel.expert ({parallel.expert}) must divide model.experts, which is {model.experts}."
