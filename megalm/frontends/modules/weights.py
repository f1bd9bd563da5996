"""The weights and buffers of a user's module, to and from a checkpoint."""

import hashlib
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.checkpoint import Checkpoint, load_section
from megalm.contracts import Shard
from megalm.models.initial import saved_buffers
from megalm.parallel import describe_shard
from megalm.runtime.errors import UserError
from megalm.runtime.world import World

_log = logging.getLogger(__name__)

BUFFERS = "buffers"
_LISTED = 8


def parameter_counts(model: nn.Module) -> tuple[int, int]:
    """Of the whole model: the trainable, and all."""
    sizes = [
        (sum(math.prod(box.shape) for box in at.boxes), model.get_parameter(name).requires_grad)
        for name, at in mpu.shard_map(model).items()
    ]
    return sum(size for size, trained in sizes if trained), sum(size for size, _ in sizes)


def weight_shards(model: nn.Module, but: Collection[str] = ()) -> list[Shard]:
    """Of a module that every data-parallel rank holds alike."""
    group, placements = mpu.get_data_parallel_group(), mpu.shard_map(model)
    held = [
        describe_shard(name, model.get_parameter(name), at, group)
        for name, at in placements.items()
        if name not in but
    ]
    return [shard for local_shard in held for shard in local_shard.shards(local_shard.tensor)]


def _on_this_tensor_rank(name: str) -> str:
    return f"{name}.rank{mpu.get_model_parallel_rank()}of{mpu.get_model_parallel_world_size()}"


def buffer_shards(model: nn.Module, world: World) -> list[Shard]:
    """Rank 0 writes them. One that differs within the tensor group is saved for each of its ranks."""
    buffers, ranks = saved_buffers(model), mpu.get_model_parallel_world_size()
    digests = [[""] * len(buffers)]
    if ranks > 1:
        raw = (buffer.detach().cpu().contiguous().view(-1).view(torch.uint8) for buffer in buffers.values())
        digests = world.gather([hashlib.sha256(own.numpy().tobytes()).hexdigest() for own in raw])[:ranks]
    return [
        Shard(
            mpu.Box.whole(_on_this_tensor_rank(name) if len(set(copies)) > 1 else name, buffer.shape), buffer
        )
        for (name, buffer), copies in zip(buffers.items(), zip(*digests, strict=True), strict=True)
        if world.rank < (ranks if len(set(copies)) > 1 else 1)
    ]


def take_from_first(tensors: Sequence[Tensor], group: dist.ProcessGroup | None, device: torch.device) -> None:
    if group is not None and group.size() > 1:
        for tensor in tensors:
            sent = tensor.detach().to(device).contiguous()
            dist.broadcast(sent.view(-1).view(torch.uint8), group=group, group_src=0)
            tensor.detach().copy_(sent)


def first_rows(shard: Shard, shape: Sequence[int]) -> Shard:
    """What a stored tensor of `shape` can fill of `shard`, where only their numbers of rows differ."""
    box = shard.box
    if not shape or tuple(shape[1:]) != box.shape[1:]:
        return shard
    rows = max(0, min(box.size[0], shape[0] - box.offset[0]))
    return Shard(replace(box, shape=tuple(shape), size=(rows, *box.size[1:])), shard.tensor[:rows])


def load_weights(checkpoint: Checkpoint, model: nn.Module, *, vocab_size: int | None = None) -> None:
    """Those that fit by name. The others are reported. Tensors with `vocab_size` rows may have grown."""
    saved, stored_buffers = checkpoint.entries("model"), checkpoint.entries(BUFFERS)
    weights, buffers = weight_shards(model), []
    for name, buffer in saved_buffers(model).items():
        own = _on_this_tensor_rank(name) if _on_this_tensor_rank(name) in stored_buffers else name
        buffers.append(Shard(mpu.Box.whole(own, buffer.shape), buffer))
    names = {shard.box.name for shard in (*weights, *buffers)}
    stored = {name for name in (*saved, *stored_buffers) if name in names or ".rank" not in name}
    report_fit(str(checkpoint.path), names - stored, stored - names, len(names))
    fitted = [
        first_rows(shard, saved[shard.box.name].shape) if shard.box.shape[:1] == (vocab_size,) else shard
        for shard in weights
        if shard.box.name in saved
    ]
    load_section(checkpoint, "model", fitted)
    load_section(checkpoint, BUFFERS, [shard for shard in buffers if shard.box.name in stored_buffers])


def report_fit(where: str, missing: Collection[str], unexpected: Collection[str], total: int) -> None:
    def listed(names: Collection[str]) -> str:
        rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        return ", ".join(sorted(names)[:_LISTED]) + rest

    if len(missing) >= total:
        raise UserError(
            f"{where} has none of this model's weights. It has {listed(unexpected) or 'nothing'}."
        )
    if missing:
        _log.warning("Missing from %s, and left as they are: %s.", where, listed(missing))
    if unexpected:
        _log.warning("Unexpected in %s, and not loaded: %s.", where, listed(unexpected))
