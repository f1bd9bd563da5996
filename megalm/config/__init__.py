"""The typed config of a run. docs/config.md lists its keys."""

from megalm.config._data import DataConfig, PairConfig, SourceConfig, language_of
from megalm.config._deepspeed import DeepSpeedJson
from megalm.config._loading import config_from_dict, dump_config, load_config
from megalm.config._model import SHAPE_KEYS, TRAINING_KEYS, ModelConfig
from megalm.config._schema import (
    CheckpointConfig,
    Config,
    DeepSpeedConfig,
    Fp16Config,
    FsdpConfig,
    GuardConfig,
    OptimConfig,
    ParallelConfig,
    RunConfig,
    TrainConfig,
    WandbConfig,
)
from megalm.config._seq2seq import NoiseConfig, Search, TranslateConfig
from megalm.config._training_options import LoadingConfig, LossConfig

__all__ = [
    "SHAPE_KEYS",
    "TRAINING_KEYS",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DeepSpeedConfig",
    "DeepSpeedJson",
    "Fp16Config",
    "FsdpConfig",
    "GuardConfig",
    "LoadingConfig",
    "LossConfig",
    "ModelConfig",
    "NoiseConfig",
    "OptimConfig",
    "PairConfig",
    "ParallelConfig",
    "RunConfig",
    "Search",
    "SourceConfig",
    "TrainConfig",
    "TranslateConfig",
    "WandbConfig",
    "config_from_dict",
    "dump_config",
    "language_of",
    "load_config",
]
