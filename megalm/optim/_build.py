"""The optimizer and the schedule that a config asks for."""

import torch
from torch import nn

from megalm.config import OptimConfig
from megalm.optim._schedule import AnnealingLR


def build_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.Optimizer:
    """Fused AdamW, which decays matrices and leaves biases and norms alone."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def build_schedule(optimizer: torch.optim.Optimizer, config: OptimConfig, steps: int) -> AnnealingLR:
    """Update n has the rate of position n: the peak at `warmup_steps`, and the floor at the last step."""
    ratio = config.min_lr / config.lr if config.min_lr is not None and config.lr else None
    return AnnealingLR(
        optimizer,
        config.lr,
        config.warmup_steps,
        max(0, (config.decay_steps or steps) - config.warmup_steps),
        config.schedule,
        last_iter=0,
        decay_ratio=0.1 if ratio is None else ratio,
        linear_ratio=ratio or 0.0,
    )
