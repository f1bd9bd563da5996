"""The training loop and its step. They know no model and no dataset, only a Task, a Backend and callbacks."""

from megalm.training.callbacks.best import Best
from megalm.training.callbacks.console import Console
from megalm.training.callbacks.controls import Controls
from megalm.training.callbacks.evaluation import Evals, Evaluate, FinalTest, evaluate
from megalm.training.callbacks.guard import Diverged, Guard
from megalm.training.callbacks.histograms import Histograms
from megalm.training.callbacks.profile import Profile
from megalm.training.callbacks.report import Report
from megalm.training.callbacks.save import Save
from megalm.training.callbacks.trackers import MetricsFile, TensorBoard, read_metrics
from megalm.training.callbacks.wandb import WeightsAndBiases
from megalm.training.callbacks.wandb_mark import WandbMark
from megalm.training.callbacks.wandb_writer import WandbWriter
from megalm.training.loop import Callback, Histogram, Loop, Progress
from megalm.training.step import Request, StepResult, launch_step, loss_factors
