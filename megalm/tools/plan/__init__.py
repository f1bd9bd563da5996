"""Ranking layouts by estimates of their memory, traffic and time. docs/verify-and-plan.md has the formulas."""

from megalm.tools.plan.estimates import Estimate, Hardware, estimate
from megalm.tools.plan.job import Job, Layout
from megalm.tools.plan.search import plan
