"""The typed config of a run. docs/config.md lists its keys."""

from megalm.config.data import DataConfig, PairConfig, SourceConfig, language_of
from megalm.config.deepspeed import DeepSpeedJson
from megalm.config.evals import EVALS_PREFIX, EvalsConfig, lower_is_better
from megalm.config.loading import (
    WRITTEN_BY_A_RUN,
    as_override,
    config_from_dict,
    config_values,
    dump_config,
    keep_stored_defaults,
    load_config,
    nested,
    overridden_keys,
    shipped_configs,
    stored_config,
)
from megalm.config.model import SHAPE_KEYS, TRAINING_KEYS, ModelConfig
from megalm.config.optim import Fp16Config, OptimConfig
from megalm.config.parallel import DeepSpeedConfig, FsdpConfig, ParallelConfig
from megalm.config.run_sections import CheckpointConfig, GuardConfig, RunConfig, TrainConfig, WandbConfig
from megalm.config.schema import LAYOUT_KEYS, Config, ScriptConfig
from megalm.config.segments import Segment, in_phase, plan_segments
from megalm.config.seq2seq import Search, TranslateConfig
from megalm.config.training_options import LoadingConfig, LossConfig
from megalm.config.validation import validate
from megalm.config.values import (
    Amount,
    Count,
    Positive,
    Rate,
    Section,
    Share,
    Size,
    Text,
    listed,
    why_refused,
)
from megalm.config.yaml import YamlDocument
