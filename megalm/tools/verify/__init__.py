"""Checking that a layout matches a single-process run. See docs/verify-and-plan.md."""

from megalm.tools.verify.config import only_errors_from, scratch_folder, verify_config, verify_configs
from megalm.tools.verify.model import verify_model
from megalm.tools.verify.record import Difference, Verdict
