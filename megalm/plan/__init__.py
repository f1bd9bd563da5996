"""Ranking layouts by estimates of their memory, traffic and time. docs/verify-and-plan.md has the formulas."""

from megalm.plan._estimate import Estimate, Hardware, estimate
from megalm.plan._job import Job, Layout
from megalm.plan._search import plan

__all__ = ["Estimate", "Hardware", "Job", "Layout", "estimate", "plan"]
