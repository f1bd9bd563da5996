"""From a config to a Task, a Backend and callbacks, and through the loop. See docs/training.md."""

from megalm.run._freezing import check_trained_stages, frozen_names
from megalm.run._layout import check_split, fit_layout, tune_allocator
from megalm.run._train import RunResult, check_run, preview, set_up_afresh, train, with_whole_shape

__all__ = [
    "RunResult",
    "check_run",
    "check_split",
    "check_trained_stages",
    "fit_layout",
    "frozen_names",
    "preview",
    "set_up_afresh",
    "train",
    "tune_allocator",
    "with_whole_shape",
]
