"""Sorting a rank's parameters into the optimizer's groups, each with its own learning rate and weight decay."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from megalm.config import OptimConfig
from megalm.config.optim import ParameterGroup
from megalm.contracts import LocalShard
from megalm.optim.base import Group
from megalm.optim.schedule import LR_FACTOR
from megalm.runtime.errors import UserError


class WidthScaling(NamedTuple):
    """muP: the model is `ratio` times as wide as the one that was tuned. `output_names` scale the logits."""

    ratio: float = 1.0
    output_names: Collection[str] = ()


def matching_group(config: OptimConfig, names: Sequence[str]) -> ParameterGroup | None:
    """The first of `optim.groups` that matches the tensors `names`, which are fused into one parameter."""
    numbers = {
        next((n for n, group in enumerate(config.groups) if any(part in name for part in group.match)), None)
        for name in names
    }
    if len(numbers) > 1:
        raise UserError(
            f"optim.groups separates {', '.join(names[:3])}, which are one parameter. Put them in the same group."
        )
    number = numbers.pop()
    return None if number is None else config.groups[number]


def parameter_groups(
    local_shards: Sequence[LocalShard], config: OptimConfig, width: WidthScaling
) -> list[Group]:
    """Without `optim.groups`, matrices are decayed, and biases and norms are not."""
    groups: dict[tuple[bool, bool, float, float], Group] = {}
    for local_shard in local_shards:
        axes = len(local_shard.boxes[0].shape)
        is_hidden_matrix = axes == 2 and "blocks" in local_shard.name.split(".")
        is_mtp_projection = axes == 2 and local_shard.name.startswith("mtp.")
        uses_muon = config.name == "muon" and is_hidden_matrix
        lr, decay = config.lr, config.weight_decay if axes > 1 else 0.0
        if uses_muon:
            lr, decay = config.muon_lr or lr, _stated_or(config.muon_weight_decay, decay)
        factor = lr / config.lr if config.lr else 1.0
        if own := matching_group(config, [box.name for box in local_shard.boxes]):
            factor, decay = factor * own.lr_scale, _stated_or(own.weight_decay, decay)
        if is_hidden_matrix or is_mtp_projection or local_shard.name in width.output_names:
            # Muon's update has the RMS of AdamW's but a flat spectrum, so its effect grows with sqrt(width).
            shrinkage = width.ratio**0.5 if uses_muon else width.ratio
            factor, decay = factor / shrinkage, decay * shrinkage  # The weights decay as fast at any width.
        settings = {"params": [], "weight_decay": decay, "hidden": uses_muon, LR_FACTOR: factor}
        groups.setdefault((axes > 1, uses_muon, factor, decay), settings)["params"].append(local_shard.tensor)
    return list(groups.values())


def _stated_or(stated: float | None, default: float) -> float:
    return default if stated is None else stated
