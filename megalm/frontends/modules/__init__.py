"""Training a module that a user built, on the one loop. Trainer and the experiment runtime share this."""

from megalm.frontends.modules.feeds import (
    DatasetFeed,
    Feed,
    LoaderFeed,
    dealt_batches,
    default_workers,
    whole_set,
)
from megalm.frontends.modules.hosting import Hosted
from megalm.frontends.modules.optimizers import (
    OPTIMIZER_TYPES,
    UserOptimizer,
    get_optimizer,
    get_optimizer_param_groups,
    optimizer_over,
)
from megalm.frontends.modules.passes import (
    call_model,
    forward_takes,
    label_shift,
    precision_of,
    shift_of,
    with_no_mems,
)
from megalm.frontends.modules.task import ModuleTask, evaluate_batches
from megalm.frontends.modules.weights import (
    first_rows,
    load_weights,
    parameter_counts,
    report_fit,
    take_from_first,
    weight_shards,
)
