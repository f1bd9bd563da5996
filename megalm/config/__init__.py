"""The typed config of a run. docs/config.md lists its keys."""

from megalm.config._loading import config_from_dict, dump_config, load_config
from megalm.config._schema import (
    CheckpointConfig,
    Config,
    DataConfig,
    Fp16Config,
    GuardConfig,
    ModelConfig,
    OptimConfig,
    ParallelConfig,
    RunConfig,
    SourceConfig,
    TrainConfig,
)

__all__ = [
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "Fp16Config",
    "GuardConfig",
    "ModelConfig",
    "OptimConfig",
    "ParallelConfig",
    "RunConfig",
    "SourceConfig",
    "TrainConfig",
    "config_from_dict",
    "dump_config",
    "load_config",
]
