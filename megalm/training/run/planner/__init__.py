"""Ranking layouts by estimates of their memory, traffic and time. docs/verify-and-plan.md has the formulas."""

from megalm.training.run.planner.estimates import Estimate, estimate
from megalm.training.run.planner.hardware import Efficiency, Hardware, gpu_tflops
from megalm.training.run.planner.job import Job, Layout
from megalm.training.run.planner.search import plan
