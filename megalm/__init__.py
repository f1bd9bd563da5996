"""Model-parallel pretraining in which the parallel layout never changes the run.

These names are the public API, with those of `megalm.nn` and `megalm.experiment`. All other modules are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_NAMES = {
    "config": "Config ModelConfig config_from_dict load_config",
    "config.registry": "register",
    "families": "Family",
    "contracts": "LossTerm",
    "tasks.losses": "Loss ModelOutputs",
    "training.run": "RunResult train",
    "training": "Callback Request StepResult",
    "runtime.world": "World",
    "runtime.errors": "RunFailed UserError",
    "inference": "LanguageModel Translator load",
    "checkpoint": "open_checkpoint read_tensor",
    "convert": "export_model",
    "models": "Decoder EncoderDecoder GPT2Model",
    "optim": "AnnealingLR",
    "tools.verify": "verify_config verify_model",
    "frontends.trainer": """Trainer accuracy_metric bleu_metric f1_macro_metric f1_metric rouge_metric get_optimizer
        get_optimizer_param_groups log_dist""",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def _import_on_demand(name: str) -> Any:
    """Since torch takes seconds to import."""
    if name not in _HOMES:
        raise AttributeError(f"module 'megalm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"megalm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


if TYPE_CHECKING:
    from megalm.checkpoint import open_checkpoint as open_checkpoint
    from megalm.checkpoint import read_tensor as read_tensor
    from megalm.config import Config as Config
    from megalm.config import ModelConfig as ModelConfig
    from megalm.config import config_from_dict as config_from_dict
    from megalm.config import load_config as load_config
    from megalm.config.registry import register as register
    from megalm.contracts import LossTerm as LossTerm
    from megalm.convert import export_model as export_model
    from megalm.families import Family as Family
    from megalm.frontends.trainer import Trainer as Trainer
    from megalm.frontends.trainer import accuracy_metric as accuracy_metric
    from megalm.frontends.trainer import bleu_metric as bleu_metric
    from megalm.frontends.trainer import f1_macro_metric as f1_macro_metric
    from megalm.frontends.trainer import f1_metric as f1_metric
    from megalm.frontends.trainer import get_optimizer as get_optimizer
    from megalm.frontends.trainer import get_optimizer_param_groups as get_optimizer_param_groups
    from megalm.frontends.trainer import log_dist as log_dist
    from megalm.frontends.trainer import rouge_metric as rouge_metric
    from megalm.inference import LanguageModel as LanguageModel
    from megalm.inference import Translator as Translator
    from megalm.inference import load as load
    from megalm.models import Decoder as Decoder
    from megalm.models import EncoderDecoder as EncoderDecoder
    from megalm.models import GPT2Model as GPT2Model
    from megalm.optim import AnnealingLR as AnnealingLR
    from megalm.runtime.errors import RunFailed as RunFailed
    from megalm.runtime.errors import UserError as UserError
    from megalm.runtime.world import World as World
    from megalm.tasks.losses import Loss as Loss
    from megalm.tasks.losses import ModelOutputs as ModelOutputs
    from megalm.tools.verify import verify_config as verify_config
    from megalm.tools.verify import verify_model as verify_model
    from megalm.training import Callback as Callback
    from megalm.training import Request as Request
    from megalm.training import StepResult as StepResult
    from megalm.training.run import RunResult as RunResult
    from megalm.training.run import train as train
else:
    __getattr__ = _import_on_demand
