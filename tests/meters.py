"""What a rank's step really holds and sends."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from megalm.runtime.memory import TensorMemory
from megalm.training import Callback
from megalm.training.run import train

# Which argument has all of a collective's data, and how many times a ring sends all but one share of it.
_RINGS = {
    "allreduce_": (0, 2),
    "_allgather_base_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
    "alltoall_base_": (1, 1),
    "broadcast_": (0, 1),
}
_UNCOUNTED = ("recv_", "allgather_", "barrier")  # The other end of a send, and JSON.


class Meter(TensorMemory, Callback):
    """The peak and the bytes sent in step 3, when all that lasts has been made."""

    sent = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.partition(".")[0]
        # Weights are broadcast where gloo stands in for an all-gather. The batch's integers are left out.
        is_batch = name == "broadcast_" and not args[0][0].is_floating_point()
        if function.namespace == "c10d" and name not in _UNCOUNTED and not is_batch:
            group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
            ranks = group.size()
            place, times = (0, None) if name == "send" else _RINGS[name]
            size = sum(tensor.nbytes for tensor in tree_leaves(args[place]))
            if name == "alltoall_base_" and (
                rows := args[4]
            ):  # An uneven all-to-all lists the rows for each rank.
                self.sent += size * (sum(rows) - rows[group.rank()]) / max(1, sum(rows))
            else:
                self.sent += size if times is None else size * times * (ranks - 1) / ranks
        return super().__torch_dispatch__(function, types, args, kwargs)

    def after_step(self, loop, result):
        if loop.progress.step == 2:
            self.peak, self.sent = self.held, 0
        self.result = self.peak, self.sent


def measure(config):
    """On each rank. The config must have three steps, and neither save nor validate."""
    with Meter() as meter:
        train(config, callbacks=[meter], console=False)
    return meter.result
