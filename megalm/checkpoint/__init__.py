"""Checkpoints that can be loaded on any layout. docs/checkpoints.md describes the format."""

from megalm.checkpoint.folder import EXPERIMENT_NAMES, CheckpointFolder, is_checkpoint, is_run, run_of
from megalm.checkpoint.generators import GENERATORS, describe_layout, generator_shards, restore_generators
from megalm.checkpoint.loading import (
    NoIntactCheckpoint,
    describe_checkpoint,
    load_section,
    open_checkpoint,
    read_tensor,
)
from megalm.checkpoint.manifest import EMA, FORMAT_VERSION, FROZEN, Checkpoint, DamagedCheckpoint
from megalm.checkpoint.saving import CheckpointWriter, bytes_to_write
from megalm.runtime.locks import Lock
