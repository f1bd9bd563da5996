"""Libraries that are imported only when a config or command asks for them."""

import importlib
import importlib.util
from typing import Any

from megalm.runtime.errors import UserError

_INSTALL_HINTS = {
    "apex": "build it from github.com/NVIDIA/apex with its CUDA extensions. PyPI's apex is another package.",
    "bitsandbytes": "pip install 'megalm[8bit]'",
    "deepspeed": "pip install 'megalm[deepspeed]'",
    "fla": "pip install 'megalm[linear-attention]'",
    "lm_eval": "pip install 'megalm[harness]'",
    "matplotlib": "pip install 'megalm[plot]'",
    "optuna": "pip install 'megalm[experiment]'",
    "_jsonnet": "pip install 'megalm[experiment]'",
    "rouge_score": "pip install 'megalm[rouge]'",
    "transformers": "pip install 'megalm[hf]'",
    "wandb": "pip install 'megalm[wandb]'",
}


def install_hint(package: str) -> str:
    return _INSTALL_HINTS[package]


def check_extra(package: str, wanted_by: str) -> None:
    """Raise UserError if `package` is not installed. It does not import it, which can take seconds."""
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{wanted_by} needs {package}: {_INSTALL_HINTS[package]}")


def import_extra(module: str, wanted_by: str) -> Any:
    """Import an optional dependency, or raise UserError with the command that installs it."""
    package = module.partition(".")[0]
    check_extra(package, wanted_by)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{wanted_by} needs {module}, which cannot be imported ({error}). To get it: {_INSTALL_HINTS[package]}"
        ) from None
