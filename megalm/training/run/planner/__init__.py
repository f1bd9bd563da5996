"""Ranking layouts by estimates of their memory, traffic and time. docs/verify-and-plan.md has the formulas."""

from megalm.training.run.planner.estimates import Estimate, Hardware, estimate
from megalm.training.run.planner.job import Job, Layout
from megalm.training.run.planner.search import plan
