"""Finding an intact checkpoint, and reading from it only the shards that a rank holds."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megalm.checkpoint.folder import CheckpointFolder, is_checkpoint
from megalm.checkpoint.manifest import FORMAT_VERSION, BoxEntry, Checkpoint, DamagedCheckpoint
from megalm.contracts import Shard
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from mpu import Box

_log = logging.getLogger(__name__)


class NoIntactCheckpoint(UserError):
    """Every checkpoint of a run folder is damaged."""


@contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], world: World | None = None, *, quick: bool = False
) -> Iterator[Checkpoint]:
    """Open the checkpoint at `path` or, for a run folder, its newest intact one. It cannot be pruned while it is
    open.

    The ranks of `world` share the work of verifying it, and all get the same one. `quick` checks the tensor files
    only by size, and skips damaged checkpoints without a warning.
    """
    path, world = Path(path), world or World(alone=True)
    if path.name == "best":  # The link moves, and only a step's own name can be locked.
        path = Path(world.first(lambda: os.path.realpath(path)))
    rejected: dict[str, str] = {}
    while (name := world.first(lambda: _next_candidate(path, rejected))) is not None:
        candidate = Path(name)
        with ExitStack() as held:
            if world.rank == 0:
                held.enter_context(CheckpointFolder(candidate.parent).reading(candidate.name))
            if candidate != path and not world.first(candidate.exists):
                continue  # A live run pruned it just now, so there is a newer one.
            checkpoint, cause = _check(candidate, world, quick)
            if checkpoint is not None:
                yield checkpoint
                return
        if candidate == path:
            raise DamagedCheckpoint(path, cause)
        rejected[name] = cause
        if not quick:
            _log.warning("Skipping the damaged checkpoint %s: %s.", candidate, cause)
    if not rejected:
        raise UserError(f"There is no checkpoint in {path}. Give a run folder or one of its step folders.")
    causes = "; ".join(f"{Path(name).name}: {cause}" for name, cause in rejected.items())
    raise NoIntactCheckpoint(
        f"Every checkpoint in {path} is damaged ({causes}). Restore one, or move them away to start anew."
    )


def _next_candidate(path: Path, rejected: dict[str, str]) -> str | None:
    if is_checkpoint(path):
        return str(path)
    folder = CheckpointFolder.at(path)
    names = [str(folder.of_step(step)) for step in reversed(folder.steps())]
    return next((name for name in names if name not in rejected), None)


def _check(path: Path, world: World, quick: bool) -> tuple[Checkpoint | None, str]:
    def own_share() -> tuple[Checkpoint | None, str]:
        try:
            checkpoint = Checkpoint(path)
            for part in filter(None, (checkpoint, checkpoint.frozen)):
                for name in sorted(part.manifest.files)[world.rank :: world.size]:
                    part.check_files([name], read_tensors=not quick)
                    world.tick()
        except DamagedCheckpoint as damage:
            return None, damage.cause
        return checkpoint, ""

    checkpoint, cause = world.each(own_share)
    first_cause = world.find(cause or None)
    return (None, first_cause) if first_cause else (checkpoint, "")


@torch.no_grad()
def load_section(
    checkpoint: Checkpoint, section: str, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None
) -> None:
    """Fill each shard from whichever files hold a part of it, one file in memory at a time."""
    saved = checkpoint.manifest.tensors.get(section, {})
    if checkpoint.frozen and section == "model":
        load_section(
            checkpoint.frozen, section, [shard for shard in shards if shard.box.name not in saved], tick
        )
        shards = [shard for shard in shards if shard.box.name in saved]
    by_name = defaultdict(list)
    for shard in shards:
        name = shard.box.name
        if name not in saved or tuple(saved[name].shape) != shard.box.shape:
            has = f"the shape {saved[name].shape}" if name in saved else "no such tensor"
            raise UserError(
                f"{checkpoint.path} does not fit this model: {name} has the shape {list(shard.box.shape)} "
                f"here, and {has} there."
            )
        by_name[name].append(shard)
    for path, file in checkpoint.manifest.files.items():
        if not path.startswith(f"{section}/"):
            continue
        copies = [
            (name, shard.tensor, *overlap)
            for name, stored in file.boxes.items()
            for shard in by_name[name]
            if (overlap := _overlap(stored, shard.box)) is not None
        ]
        if copies:
            with safe_open(checkpoint.local_file(path), "pt") as reader:
                for name, target, there, here in copies:
                    target[here].copy_(reader.get_slice(name)[there] if there else reader.get_tensor(name))
            tick()


def _overlap(stored: BoxEntry, wanted: Box) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """The intersection of two boxes, as slices into the first and into the second."""
    there, here = [], []
    for a, a_size, b, b_size in zip(stored.offset, stored.size, wanted.offset, wanted.size, strict=True):
        start, stop = max(a, b), min(a + a_size, b + b_size)
        if start >= stop:
            return None
        there.append(slice(start - a, stop - a))
        here.append(slice(start - b, stop - b))
    return tuple(there), tuple(here)


def read_tensor(checkpoint: Checkpoint, name: str, section: str = "model") -> Tensor:
    """Read one unsharded tensor from a checkpoint into CPU memory."""
    entry = checkpoint.entries(section).get(name)
    if entry is None:
        raise UserError(f"{checkpoint.path} has no tensor {name} in its section {section}.")
    whole = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="cpu")
    load_section(checkpoint, section, [Shard(Box.whole(name, entry.shape), whole)])
    return whole


def describe_checkpoint(checkpoint: Checkpoint, *, tensors: bool = False) -> dict[str, Any]:
    """A summary of a checkpoint, as JSON data."""
    manifest = checkpoint.manifest
    facts = {
        "kind": "checkpoint",
        "path": str(checkpoint.path),
        "format_version": FORMAT_VERSION,
        "step": manifest.step,
        "tokens": manifest.state.get("progress", {}).get("tokens"),
        "valid_loss": manifest.valid_loss,
        "metrics": manifest.metrics,
        "parameters": sum(math.prod(entry.shape) for entry in checkpoint.entries("model").values()),
        "files": len(manifest.files),
        "bytes": sum(entry.bytes for entry in manifest.files.values()),
        "saved_on": manifest.state.get("layout"),
        "model": manifest.config.get("model"),
    }
    return {**facts, "tensors": manifest.model_dump()["tensors"]} if tensors else facts
