"""What the sequence, pipeline, context and expert axes need of a config. docs/parallelism.md has the table."""

from collections.abc import Iterator

from data_utils.errors import suggest
from megalm.config import Config

_MEMORY = "Transformer-XL's memory"
_WHOLE_SEQUENCES = {
    "model.experts": "routing ranks the tokens of a whole sequence",
    "model.adaptor_experts": "routing ranks the tokens of a whole sequence",
    "model.prompts": "prompts are shared out by the tensor group's heads alone",
    "loss.domains": "it takes the mean over a whole sequence",
    "loss.unify_encoder": "it takes the mean over a whole sequence",
    "loss.contrastive": "it runs the decoder a second time",
    "loss.parent": "the parent reads whole sequences",
}
_ALL_LAYERS = {
    "loss.softmax_layers": "it needs the states of earlier layers at the head",
    "loss.parent": "it needs the whole parent beside the layers that it teaches",
    "loss.contrastive": "it runs the decoder a second time",
    "loss.unify_encoder": "it runs the encoder a second time",
}


def job_problems(config: Config, ranks: int) -> Iterator[str]:
    """Those that need no knowledge of the model."""
    parallel = config.parallel
    sizes = {key: size for key in ("tensor", "pipeline", "context") if (size := getattr(parallel, key)) > 1}
    if ranks % (size := parallel.replica_size):
        product = " x ".join(f"parallel.{key}" for key in sizes)
        enough = suggest("{}", "nproc", size, otherwise=f"{size} ranks")
        yield (
            f"{product} is {size}, which does not divide the {ranks} rank(s) of this job. "
            f"Start it with {enough} or a multiple, or change {'one of them' if len(sizes) > 1 else product}."
        )
    elif (data := ranks // size) % parallel.expert:
        yield f"parallel.expert ({parallel.expert}) must divide the {data} data-parallel rank(s)."
    for axis in ("pipeline", "expert"):
        if getattr(parallel, axis) > 1 and parallel.backend == "deepspeed":
            yield (
                f"parallel.{axis} cannot be used with DeepSpeed, whose engine wants all its ranks to train the same "
                "tensors in one backward pass. Use parallel.backend=fsdp, which shards the same state."
            )
    if parallel.expert > 1 and config.offloads:
        yield "parallel.expert keeps each rank's experts on its device, so it cannot be used with fsdp.offload."
    if (
        parallel.stretches > parallel.context
        and parallel.backend == "deepspeed"
        and config.deepspeed.recompute
    ):
        yield (
            "deepspeed.recompute takes a tensor group's states to be equal, and parallel.sequence splits them. "
            "Use train.recompute."
        )


def model_problems(config: Config) -> Iterator[str]:
    if problem := config.model.split_problem(config.parallel.tensor):
        yield f"parallel.tensor {problem}"
    for problems in (_sequence_problems, _context_problems, _pipeline_problems):
        yield from problems(config)
    if (ranks := config.parallel.expert) > 1 and (config.model.experts or 1) % ranks:
        yield f"parallel.expert ({ranks}) must divide model.experts, which is {config.model.experts}."


def _has_memory(config: Config) -> bool:
    return config.model.positions == "relative" and config.model.memory != 0


def _refused(config: Config, axis: str, reasons: dict[str, str]) -> Iterator[str]:
    for key in filter(config.is_changed, reasons):
        yield f"parallel.{axis} cannot be used with {key}: {reasons[key]}. Remove one of them."


def _sequence_problems(config: Config) -> Iterator[str]:
    parallel = config.parallel
    by_tensor = parallel.stretches > parallel.context
    if by_tensor and _has_memory(config):
        yield f"parallel.sequence cannot be used with {_MEMORY}, which is kept whole. Set model.memory=0."
    for key in ("seq_len", "eval_seq_len"):
        if (length := getattr(config.data, key) or 0) % parallel.stretches:
            axes = " and ".join(
                ["parallel.sequence"] * by_tensor + ["parallel.context"] * (parallel.context > 1)
            )
            yield f"With {axes}, each sequence is cut in {parallel.stretches}, which must divide data.{key} ({length})."


def _context_problems(config: Config) -> Iterator[str]:
    parallel, model = config.parallel, config.model
    if parallel.context == 1:
        return
    yield from _refused(config, "context", _WHOLE_SEQUENCES)
    if model.positions.startswith("relative"):
        yield (
            f"parallel.context cannot be used with model.positions={model.positions}, whose weights are shared out "
            "by the tensor group's heads alone. Remove one of them."
        )
    ranks = parallel.tensor * parallel.context
    for key, heads in {"heads": model.heads, "encoder_heads": model.encoder.heads}.items():
        if heads % ranks:
            yield f"parallel.tensor x parallel.context ({ranks}) must divide model.{key} ({heads})."


def _pipeline_problems(config: Config) -> Iterator[str]:
    parallel, model = config.parallel, config.model
    if parallel.pipeline == 1:
        return
    yield from _refused(config, "pipeline", _ALL_LAYERS)
    if _has_memory(config):
        yield f"parallel.pipeline cannot be used with {_MEMORY}, one tensor for all layers. Set model.memory=0."
    if (model.tying or model.encoder_tying) and (model.head_gates or model.ffn_gates):
        yield "parallel.pipeline would count the gates of a tied block once in each stage. Remove one of them."
    stages, layers, given = parallel.stage_count, model.total_layers, parallel.stage_layers
    product = "parallel.pipeline" + " x parallel.interleave" * (parallel.interleave > 1)
    if stages > layers:
        yield f"{product} makes {stages} stages, and the model has only {layers} layer(s)."
    elif given and (len(given), sum(given)) != (stages, layers):
        yield f"parallel.stage_layers must be {stages} numbers, one a stage, that add up to {layers} layers."
