"""The settings that some feature of a config cannot run under. Each converter and loss term states its own."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import mpu
from megalm.config import Config
from megalm.models import active_converters, outline
from megalm.nn.moe import MoE
from megalm.tasks.objective import active_losses


def _uses_deepspeed(config: Config) -> bool:
    return config.parallel.backend == "deepspeed"


# Whether a config has each setting, and the way out.
_SETTINGS: dict[str, tuple[Callable[[Config], bool], str]] = {
    "parallel.sequence": (lambda config: config.parallel.sequence_ranks > 1, "Remove one of them"),
    "parallel.context": (lambda config: config.parallel.context > 1, "Remove one of them"),
    "parallel.pipeline": (lambda config: config.parallel.pipeline > 1, "Remove one of them"),
    "parallel.backend=deepspeed": (_uses_deepspeed, "Use parallel.backend=fsdp"),
    "parallel.zero=3": (
        lambda config: _uses_deepspeed(config) and config.parallel.zero == 3,
        "Use stage 2, or FSDP",
    ),
    "deepspeed.recompute": (
        lambda config: _uses_deepspeed(config) and config.deepspeed.recompute,
        "Use train.recompute in its place",
    ),
    "train.cuda_graphs": (lambda config: config.train.cuda_graphs is True, "Set it to auto"),
}


class Limit(NamedTuple):
    """`setting` cannot be used with the feature that `key` turns on."""

    setting: str
    key: str
    reason: str


def refusals(config: Config) -> Iterator[str]:
    """A message for each limit that `config` runs into."""
    for setting, key, reason in limits(config):
        is_set, way_out = _SETTINGS[setting]
        if is_set(config):
            yield f"{setting} cannot be used with {key}: {reason}. {way_out}."


def limits(config: Config) -> Iterator[Limit]:
    yield from _core_limits(config)
    losses = active_losses(config)
    for extension in (*active_converters(config.model), *losses):
        for setting, reason in extension.unsupported.items():
            yield Limit(setting, extension.key, reason)
    for loss in losses:
        of_layers = [kind for kind in loss.aux_kinds if kind != "encoded"]
        # The last stage has the first kind, and the stages pass an MoE's on. Only others need the model's outline.
        unknown = set(of_layers) - {"mtp", *(MoE.aux_sums if config.model.experts else ())}
        if of_layers:
            yield Limit(
                "deepspeed.recompute", loss.key, "it would lose the gradients of the layers' aux outputs"
            )
        if unknown and config.parallel.pipeline > 1 and (kinds := unknown - _summed_kinds(config)):
            yield Limit(
                "parallel.pipeline", loss.key, f"it needs the {min(kinds)} of earlier stages at the head"
            )


def _summed_kinds(config: Config) -> set[str]:
    """The aux outputs that pipeline stages pass on."""
    sizes = {"vocab_size": 1, "max_positions": config.model.max_positions or config.data.seq_len}
    with mpu.unsharded():  # The process groups may not exist yet.
        return set(outline(config.model.model_copy(update=sizes)).aux_sums)


def _core_limits(config: Config) -> Iterator[Limit]:
    model = config.model
    if model.capacity_factor:
        yield Limit(
            "parallel.context", "model.capacity_factor", "routing ranks the tokens of a whole sequence"
        )
    if model.positions == "relative" and model.memory != 0:
        key, off = "Transformer-XL's memory", "(model.memory=0 turns it off)"
        yield Limit("parallel.sequence", key, f"it is kept unsharded {off}")
        yield Limit("parallel.pipeline", key, f"it is one tensor for all layers {off}")
        yield Limit("train.cuda_graphs", key, "it moves from step to step")
    if model.positions.startswith("relative"):
        key = f"model.positions={model.positions}"
        yield Limit("parallel.context", key, "its weights are sharded by the tensor ranks' heads alone")
    if model.train_only:
        yield Limit(
            "parallel.backend=deepspeed", "model.train_only", "DeepSpeed keeps the weights' shards to itself"
        )
    for key in filter(config.is_changed, ("model.tying", "model.encoder_tying")):
        for setting in ("parallel.zero=3", "deepspeed.recompute"):
            yield Limit(setting, key, "it runs a block twice in a pass, and DeepSpeed would lose a gradient")
