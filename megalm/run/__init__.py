"""From a config to a Task, a Backend and callbacks, and through the loop. See docs/training.md."""

from megalm.run._build import build_backend, build_model
from megalm.run._freezing import check_trained_stages, frozen_names
from megalm.run._layout import check_split, fit_layout
from megalm.run._process import process_groups, tune_allocator
from megalm.run._train import RunResult, check_run, preview, set_up_afresh, train, with_whole_shape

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
