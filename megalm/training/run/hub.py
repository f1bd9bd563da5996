"""The hub names of a config: one rank resolves each, and a resume keeps the commits that the run began with."""

import os
from dataclasses import asdict
from typing import Any

from data_utils.hub import Snapshot, pinned_snapshots, snapshot_key
from data_utils.tokenization import load_tokenizer
from megalm.config import Config
from megalm.convert import fetch_for_all_ranks, hub_model
from megalm.runtime.world import World
from megalm.training.run.origin import Origin
from megalm.training.run.tokenizer import run_tokenizer


def fetch_from_hub(config: Config, origin: Origin | None, world: World) -> None:
    """Download what the config names on the hub, so that no rank needs the hub later. Call it in `pinned_snapshots`."""
    teacher = config.loss.parent
    if teacher and not world.first(lambda: os.path.exists(os.path.expanduser(teacher))):
        stored = origin.checkpoint.manifest.state.get("hub", {}) if origin and origin.checkpoint else {}
        if (key := snapshot_key("model", teacher)) in stored:
            with pinned_snapshots() as snapshots:
                snapshots[key] = Snapshot(**stored[key])
        hub_model(teacher, world)

    def load_tokenizers() -> None:
        if config.data.tokenizer not in (None, "byte", "char"):
            run_tokenizer(config, origin)
        if origin is not None and origin.kind == "weights" and config.loading.old_tokenizer:
            load_tokenizer(config.loading.old_tokenizer)

    if world.size > 1:
        fetch_for_all_ranks(world, load_tokenizers)


def hub_state() -> dict[str, Any]:
    """The commits that this job took from the hub, for its checkpoints."""
    with pinned_snapshots() as snapshots:
        return {key: asdict(snapshot) for key, snapshot in snapshots.items()}
