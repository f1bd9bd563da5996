"""Model-parallel pretraining in which the parallel layout never changes the run.

These names are the public API, with those of `megalm.experiment`. All other modules are private.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_NAMES = {
    "config": "Config ModelConfig config_from_dict load_config",
    "run": "RunResult train",
    "engine": "Callback Request StepResult",
    "world": "World",
    "errors": "RunFailed UserError",
    "inference": "LanguageModel Translator load",
    "checkpoint": "open_checkpoint read_tensor",
    "convert": "export_model",
    "models": "Decoder EncoderDecoder GPT2Model",
    "optim": "AnnealingLR",
    "verify": "verify_config verify_model",
    "frontends.trainer": """Trainer accuracy_metric bleu_metric f1_macro_metric f1_metric rouge_metric get_optimizer
        get_optimizer_param_groups log_dist""",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'megalm' has no attribute {name!r}")
    # On demand, since torch takes seconds to import.
    return getattr(importlib.import_module(f"megalm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
