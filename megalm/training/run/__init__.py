"""From a config to a Task, a Backend and callbacks, and through the loop. See docs/training.md."""

from megalm.training.run.build import build_backend, build_model
from megalm.training.run.freezing import check_trained_stages, frozen_names
from megalm.training.run.job import RunResult, check_run, preview, set_up_afresh, train, with_whole_shape
from megalm.training.run.layout import check_split, fit_layout
from megalm.training.run.process import process_groups, tune_allocator

__all__ = [
    "RunResult",
    "build_backend",
    "build_model",
    "check_run",
    "check_split",
    "check_trained_stages",
    "fit_layout",
    "frozen_names",
    "preview",
    "process_groups",
    "set_up_afresh",
    "train",
    "tune_allocator",
    "with_whole_shape",
]
