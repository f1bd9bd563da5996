"""Optimizers and learning-rate schedules."""

from megalm.optim.base import ShardAwareOptimizer
from megalm.optim.build import (
    AdamKernel,
    build_optimizer,
    build_schedule,
    cooldown_length,
    rate_at,
    start_state,
)
from megalm.optim.schedule import AnnealingLR
