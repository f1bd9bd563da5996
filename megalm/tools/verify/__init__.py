"""Checking that a layout gives the run of one process. See docs/verify-and-plan.md."""

from megalm.tools.verify.config import scratch_folder, verify_config, verify_configs
from megalm.tools.verify.model import verify_model
from megalm.tools.verify.record import Difference, Verdict

__all__ = ["Difference", "Verdict", "scratch_folder", "verify_config", "verify_configs", "verify_model"]
