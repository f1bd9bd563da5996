"""Short summaries of tensors that show how far apart the tensors are, and a vote among such summaries.

A sketch is a random projection of a tensor, followed by the tensor's norm. The distance between two projections is
about that between the two tensors, whether they differ a little everywhere or much in one element.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

_SIDE = 8
SKETCH_SIZE = _SIDE * _SIDE + 1
_MOST_CANDIDATES = 16
_ELEMENTS_AT_ONCE = 2**24  # An fp32 copy of a whole output head's gradient would take gigabytes.


@functools.lru_cache(64)
def _signs(length: int, seed: int, device: torch.device) -> Tensor:
    """They are drawn on the CPU, since different kinds of GPU draw different numbers."""
    bits = torch.randint(2, (length, _SIDE), generator=torch.Generator().manual_seed(seed), device="cpu")
    return ((2.0 * bits - 1) / _SIDE**0.5).to(device)


@torch.no_grad()
def sketch(values: Tensor) -> Tensor:
    matrix = values.reshape(-1, values.shape[-1] if values.dim() else 1)
    rows, columns = (_signs(length, axis, matrix.device) for axis, length in enumerate(matrix.shape))
    projected, norms = [], []
    for chunk in matrix.split(max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])):
        projected.append((wide := chunk.float()) @ columns)
        norms.append(torch.linalg.vector_norm(wide))
    norm = torch.linalg.vector_norm(torch.stack(norms))
    return torch.cat([(rows.T @ torch.cat(projected)).flatten(), norm.view(1)])


class Limits(NamedTuple):
    """How far each of some tensors may be off: by `relative` times its norm, which counts as at least `least_norm`."""

    relative: Tensor
    least_norm: Tensor

    def exceeded(self, sketches: Tensor, reference: Tensor) -> Tensor:
        """Which of `sketches` [..., tensors, SKETCH_SIZE] differ from the reference. Two that are not finite agree."""
        gaps = torch.linalg.vector_norm((sketches - reference)[..., :-1].double(), dim=-1)
        is_close = gaps <= self.relative * reference[:, -1].maximum(self.least_norm)
        is_finite, reference_is_finite = sketches.isfinite().all(-1), reference.isfinite().all(-1)
        return torch.where(reference_is_finite, ~(is_close & is_finite), is_finite)


def elect(votes: Tensor, limits: Limits) -> list[Tensor]:
    """Return the result that most `votes` [replicas, passes, tensors, SKETCH_SIZE] agree with, or several in a tie.

    If fewer than half of the votes agree, no result is returned, since a few that happen to be close must not
    outvote the rest. In a tie, a finite result wins over one that is not.
    """
    ballots = votes.flatten(0, 1)
    candidates = range(0, len(ballots), -(-len(ballots) // _MOST_CANDIDATES))
    supporters = {number: ~limits.exceeded(ballots, ballots[number]).any(-1) for number in candidates}
    most = max(int(own.sum()) for own in supporters.values())
    winners: list[int] = []
    for number, own in supporters.items():
        if own.sum() == most >= len(ballots) / 2 and not any(supporters[other][number] for other in winners):
            winners.append(number)
    results = [ballots[number] for number in winners]
    return [result for result in results if result.isfinite().all()] or results
