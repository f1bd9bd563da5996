"""Loss terms beside the cross entropy, for any of the models. docs/options.md has the formulas."""

from megalm.losses._consolidation import Consolidation
from megalm.losses._distillation import check_parent
from megalm.losses._objective import Objective

__all__ = ["Consolidation", "Objective", "check_parent"]
