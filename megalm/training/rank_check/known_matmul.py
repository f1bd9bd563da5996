"""A matmul with a known result, which a rank runs by itself. It tells apart ranks that work on one micro-batch."""

from typing import NamedTuple

import torch

import mpu
from megalm.runtime.timers import PhaseTimers

_SIZE_ON_A_GPU, _SIZE_ON_A_CPU = 4096, 256
_REPEATS = 10


class MatmulResult(NamedTuple):
    is_right: bool
    seconds: float  # Of the fastest repeat.


class KnownMatmul:
    """The entries are -1, 0 and 1, so every sum is a small whole number, which even bf16 holds exactly."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        size = _SIZE_ON_A_CPU if device.type == "cpu" else _SIZE_ON_A_GPU
        generator = torch.Generator().manual_seed(0)
        left, right, mask = torch.randint(-1, 2, (3, size, size), generator=generator, dtype=torch.int8)
        self._operands = left.clone(), right * mask  # More zeros keep the sums below 256.
        # Freivalds' check: the host needs only to multiply the operands by a vector.
        self._vector = torch.randint(1, 1000, (size,), generator=generator).double()
        self._expected = self._operands[0].double() @ (self._operands[1].double() @ self._vector)

    @torch.no_grad()
    def run(self) -> MatmulResult:
        left, right = (operand.to(self._device).to(self._dtype) for operand in self._operands)
        vector, timers, found = self._vector.to(self._device), PhaseTimers(self._device), []
        for repeat in range(_REPEATS):
            with timers.phase(str(repeat)):
                product = mpu.matmul(left, right)
            found.append(torch.cat([rows.double() @ vector for rows in product.chunk(8)]))
        is_right = bool((torch.stack(found).cpu() == self._expected).all())
        return MatmulResult(is_right, min(timers.collect().values()))
