"""Optimizers and learning-rate schedules."""

from megalm.optim._base import ShardAwareOptimizer
from megalm.optim._build import (
    AdamKernel,
    build_optimizer,
    build_schedule,
    cooldown_length,
    rate_at,
    start_state,
)
from megalm.optim._schedule import AnnealingLR

__all__ = [
    "AdamKernel",
    "AnnealingLR",
    "ShardAwareOptimizer",
    "build_optimizer",
    "build_schedule",
    "cooldown_length",
    "rate_at",
    "start_state",
]
