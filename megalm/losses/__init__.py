"""Loss terms beside the cross entropy, for any of the models. docs/options.md has the formulas."""

from megalm.losses.consolidation import Consolidation
from megalm.losses.distillation import check_parent
from megalm.losses.objective import Objective

__all__ = ["Consolidation", "Objective", "check_parent"]
