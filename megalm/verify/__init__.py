"""Checking that a layout gives the run of one process. See docs/verify-and-plan.md."""

from megalm.verify._config import verify_config
from megalm.verify._model import verify_model
from megalm.verify._record import Difference, Verdict

__all__ = ["Difference", "Verdict", "verify_config", "verify_model"]
