"""From a config to a Task, a Backend and callbacks, and through the loop. See docs/training.md."""

from megalm.run._layout import tune_allocator
from megalm.run._train import RunResult, check_run, preview, train

__all__ = ["RunResult", "check_run", "preview", "train", "tune_allocator"]
