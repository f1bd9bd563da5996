"""Model-parallel pretraining in which the parallel layout never changes the run."""

import importlib
from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name != "load":
        raise AttributeError(f"module 'megalm' has no attribute {name!r}")
    return importlib.import_module("megalm.inference").load  # On demand, since torch takes seconds to import.
