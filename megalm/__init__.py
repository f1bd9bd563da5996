"""Model-parallel pretraining in which the parallel layout never changes the run."""

import importlib
from typing import Any

__version__ = "0.1.0"

_TRAINER = """Trainer accuracy_metric bleu_metric f1_macro_metric f1_metric get_optimizer get_optimizer_param_groups
    log_dist rouge_metric"""
_HOMES = {
    "load": "inference",
    "AnnealingLR": "optim",
    "Callback": "engine",
    "UserError": "errors",
    "verify_model": "verify",
    **dict.fromkeys(_TRAINER.split(), "frontends.trainer"),
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'megalm' has no attribute {name!r}")
    # On demand, since torch takes seconds to import.
    return getattr(importlib.import_module(f"megalm.{_HOMES[name]}"), name)
