"""The one loop and the one step. They know no model and no dataset: only a Task, a Backend and callbacks."""

from megalm.engine._best import Best
from megalm.engine._console import Console
from megalm.engine._controls import Controls
from megalm.engine._evaluate import Evaluate, FinalTest, evaluate
from megalm.engine._guard import Diverged, Guard
from megalm.engine._histograms import Histograms
from megalm.engine._loop import Callback, Histogram, Loop, Progress
from megalm.engine._profile import Profile
from megalm.engine._report import Report
from megalm.engine._save import Save
from megalm.engine._step import Request, StepResult, launch_step, loss_factors
from megalm.engine._trackers import MetricsFile, TensorBoard, read_metrics
from megalm.engine._wandb import WeightsAndBiases
from megalm.engine._wandb_mark import WandbMark
from megalm.engine._wandb_writer import WandbWriter

__all__ = [
    "Best",
    "Callback",
    "Console",
    "Controls",
    "Diverged",
    "Evaluate",
    "FinalTest",
    "Guard",
    "Histogram",
    "Histograms",
    "Loop",
    "MetricsFile",
    "Profile",
    "Progress",
    "Report",
    "Request",
    "Save",
    "StepResult",
    "TensorBoard",
    "WandbMark",
    "WandbWriter",
    "WeightsAndBiases",
    "evaluate",
    "launch_step",
    "loss_factors",
    "read_metrics",
]
