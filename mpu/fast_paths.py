"""Switches for the optional fast implementations, each of which has a plain PyTorch reference."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

_log = logging.getLogger(__name__)

_T = TypeVar("_T")


@dataclass(eq=False)
class FastPath:
    """A fast implementation that can be turned off. While it is not `enabled`, its reference runs instead.

    `error` is why it failed on this rank, if it did.
    """

    name: str
    enabled: bool = True
    error: str | None = None

    def run(self, fast: Callable[[], _T], reference: Callable[[], _T]) -> _T:
        """Call `fast`, or `reference` if this path is off or `fast` raises.

        `fast` must fail before it changes a tensor or starts a collective. The other ranks then cannot tell
        that this one fell back, so none of them hangs.
        """
        if self.enabled and self.error is None:
            try:
                return fast()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.fail(error)
        return reference()

    def fail(self, cause: Exception | str) -> None:
        """Record why this path cannot be used on this rank."""
        first_line = str(cause).strip().partition("\n")[0]
        self.error = first_line if isinstance(cause, str) else f"{type(cause).__name__}: {first_line}"
        _log.warning("Going on without %s, which failed on this rank: %s", self.name, self.error)


FUSED_LOSS = FastPath("the fused loss kernel")
"""The switch for the Triton kernel of the cross entropy."""

FUSED_ACCUMULATION = FastPath("the matmul that accumulates in fp32")
"""The switch for the cuBLAS matmul that adds a weight gradient straight to its fp32 buffer."""

GROUPED_MATMUL = FastPath("the grouped matmul")
"""The switch for torch's kernel that multiplies the tokens of all experts at once."""

OVERLAPPED_COLLECTIVES = FastPath("collectives that overlap their matmuls")
"""The switch for the linear layers whose attribute `overlap` is set."""
