"""Trainer: any PyTorch module, on any backend, from a short script. See docs/trainer.md."""

from megalm.frontends.modules import get_optimizer, get_optimizer_param_groups
from megalm.frontends.trainer.log import log_dist
from megalm.frontends.trainer.metrics import (
    accuracy_metric,
    bleu_metric,
    f1_macro_metric,
    f1_metric,
    rouge_metric,
)
from megalm.frontends.trainer.trainer import Trainer

__all__ = [
    "Trainer",
    "accuracy_metric",
    "bleu_metric",
    "f1_macro_metric",
    "f1_metric",
    "get_optimizer",
    "get_optimizer_param_groups",
    "log_dist",
    "rouge_metric",
]
