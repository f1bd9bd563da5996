"""Ways to run a step over the data-parallel ranks. Each is a `megalm.contracts.Backend`."""

from megalm.backends._ddp import DDPBackend

__all__ = ["DDPBackend"]
