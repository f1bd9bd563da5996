"""Tiny experiments."""

import json
from pathlib import Path

from megalm.experiment import Experiment
from megalm.frontends.experiment.config import merge_patch

SPLITS = {
    "train": {"count": 40, "max_length": 4},
    "valid": {"count": 7, "max_length": 5},
    "test": {"count": 11, "max_length": 6},
}
TINY = {
    "model": {
        "type": "custom_decoder_only_t5",
        "config": {"num_layers": 2, "d_model": 16, "num_heads": 2, "d_ff": 24},
    },
    "dataset": {
        "is_decoder_only": True,
        "instance_processor": {"type": "s2s_reverse", "symbols": 5, "generate": SPLITS},
    },
    "trainer": {
        "max_steps": 6,
        "target_batch_size": 8,
        "per_device_eval_batch_size": 3,
        "learning_rate": 0.02,
        "eval_steps": 2,
        "save_steps": 2,
        "logging_steps": 1,
        "metric_for_best_model": "loss",
        "generation_max_length": 14,
    },
}
MBART = {"model": {"type": "mbart"}, "dataset": {"is_decoder_only": False}}


def write_config(folder, *patches, name="tiny"):
    """Its experiment is `folder`/`name`."""
    values = TINY | {"directory": str(folder)}
    for patch in patches:
        values = merge_patch(values, patch)
    (path := Path(folder) / f"{name}.json").write_text(json.dumps(values))
    return path


def experiment(folder, *patches, name="tiny"):
    return Experiment(write_config(folder, *patches, name=name))


def call(path, verb, *arguments):
    return getattr(Experiment(path), verb)(*arguments)


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
