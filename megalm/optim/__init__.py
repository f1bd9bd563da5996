"""Optimizers and learning-rate schedules."""

from megalm.optim._build import build_optimizer, build_schedule
from megalm.optim._schedule import AnnealingLR

__all__ = ["AnnealingLR", "build_optimizer", "build_schedule"]
