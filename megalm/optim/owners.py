"""Applying a function to whole matrices whose parts lie on several ranks. Each matrix is worked on by one owner."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from mpu import Box

ROUND_ELEMENTS = 2**25  # An owner takes about so many at a time, which bounds the buffers.
_BATCH_ELEMENTS = 2**22  # Small matrices of one shape are worked on together.

Shape = tuple[int, ...]
BatchFunction = Callable[[Tensor], Tensor]  # Over [count, rows, columns].


class _Part(NamedTuple):
    """The box that `rank` lists at `index`. Where several ranks have copies of it, only one `sends` it."""

    rank: int
    index: int  # type: ignore[assignment]
    box: Box
    sends: bool


@dataclass
class _Matrix:
    shape: Shape
    parts: list[_Part] = field(default_factory=list)
    owner: int = 0

    @property
    def cost(self) -> int:
        return math.prod(self.shape) * min(self.shape)


class MatrixOwners:
    """`boxes` are this rank's parts of named matrices, and `copies` says which copy of each part it has.

    Every rank of the job must build one, and then call `apply` at the same time. A part travels to its matrix's
    owner and the result travels back, in all-to-alls, so a rank sends and receives about twice what it holds.
    """

    def __init__(self, boxes: Sequence[Box], copies: Sequence[int], device: torch.device) -> None:
        self._device = device
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._ranks = dist.get_world_size() if dist.is_initialized() else 1
        rows = [
            [mpu.make_key(box.name), *box.shape, *box.offset, *box.size, copy]
            for box, copy in zip(boxes, copies, strict=True)
        ]
        matrices: dict[int, _Matrix] = {}
        for rank, table in enumerate(self._gather_tables(rows)):
            for index, (key, *numbers, copy) in enumerate(table):
                shape, offset, size = (tuple(numbers[start : start + 2]) for start in (0, 2, 4))
                part = _Part(rank, index, Box("", shape, offset, size, (0, 0)), copy == 0)
                matrices.setdefault(key, _Matrix(shape)).parts.append(part)
        self._rounds = self._deal(list(matrices.values()))

    def _gather_tables(self, rows: list[list[int]]) -> list[list[list[int]]]:
        if self._ranks == 1:
            return [rows]
        counts = torch.zeros(self._ranks, dtype=torch.int64, device=self._device)
        counts[self._rank] = len(rows)
        dist.all_reduce(counts)
        lengths = counts.tolist()
        padded = torch.tensor(rows + [[0] * 8] * (max(1, *lengths) - len(rows)), device=self._device)
        tables = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(tables, padded)
        return [table[:length].tolist() for table, length in zip(tables, lengths, strict=True)]

    def _deal(self, matrices: list[_Matrix]) -> list[list[_Matrix]]:
        """Give each matrix, the costliest first, to the least loaded rank that lists it. Returns this rank's rounds."""
        costs, elements = [0] * self._ranks, [0] * self._ranks
        rounds: dict[int, list[_Matrix]] = {}
        for matrix in sorted(matrices, key=lambda own: (own.cost, own.shape), reverse=True):
            matrix.owner = min((part.rank for part in matrix.parts), key=costs.__getitem__)
            in_round = rounds.setdefault(elements[matrix.owner] // ROUND_ELEMENTS, [])
            costs[matrix.owner] += matrix.cost
            elements[matrix.owner] += math.prod(matrix.shape)
            matrix.parts = [
                part
                for part in matrix.parts
                if all(part.box.size) and self._rank in (part.rank, matrix.owner)
            ]
            in_round += [matrix] if matrix.parts else []
        return [rounds[number] for number in sorted(rounds)]

    def apply(
        self, function: BatchFunction, part_of: Callable[[int], Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the index of each of this rank's boxes that is not empty, and its part of `function`'s result.

        `part_of(index)` gives that box's fp32 input, and the results are of `dtype`. Iterate to the end.
        """
        for matrices in self._rounds:
            owned = [matrix for matrix in matrices if matrix.owner == self._rank]
            mine = [(matrix, part) for matrix in matrices for part in matrix.parts if part.rank == self._rank]
            sent = [(matrix.owner, part_of(part.index)) for matrix, part in mine if part.sends]
            awaited = [(part.rank, part.box.size) for own in owned for part in own.parts if part.sends]
            received = iter(self._exchange(sent, awaited, torch.float32))
            inputs = [[(part.box, next(received)) for part in own.parts if part.sends] for own in owned]
            results = _in_batches(function, inputs)
            sent = [
                (part.rank, part.box.of_whole(whole))
                for own, whole in zip(owned, results, strict=True)
                for part in own.parts
            ]
            received = iter(
                self._exchange(sent, [(matrix.owner, part.box.size) for matrix, part in mine], dtype)
            )
            yield from ((part.index, next(received)) for _, part in mine)

    def _exchange(
        self, sent: Sequence[tuple[int, Tensor]], awaited: Sequence[tuple[int, Shape]], dtype: torch.dtype
    ) -> list[Tensor]:
        """Send tensors to ranks, and return one of each awaited shape from its rank. Each pair keeps its order."""
        if self._ranks == 1:
            return [tensor for _, tensor in sent]
        sizes_out, sizes_in = [0] * self._ranks, [0] * self._ranks
        for rank, tensor in sent:
            sizes_out[rank] += tensor.numel()
        for rank, shape in awaited:
            sizes_in[rank] += math.prod(shape)
        outgoing = torch.empty(sum(sizes_out), dtype=dtype, device=self._device)
        incoming = torch.empty(sum(sizes_in), dtype=dtype, device=self._device)
        places = _places(outgoing, [(rank, tuple(tensor.shape)) for rank, tensor in sent])
        for place, (_, tensor) in zip(places, sent, strict=True):
            place.copy_(tensor)
        dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out)
        return _places(incoming, awaited)


def _places(flat: Tensor, messages: Sequence[tuple[int, Shape]]) -> list[Tensor]:
    """The view of each (rank, shape) in a buffer that is sorted by rank."""
    order = sorted(range(len(messages)), key=lambda number: messages[number][0])
    pieces = flat.split([math.prod(messages[number][1]) for number in order])
    by_number = dict(zip(order, pieces, strict=True))
    return [by_number[number].view(shape) for number, (_, shape) in enumerate(messages)]


def _in_batches(function: BatchFunction, inputs: Sequence[Sequence[tuple[Box, Tensor]]]) -> list[Tensor]:
    """Put each matrix together from its parts, and return its result."""
    by_shape = defaultdict(list)
    results: dict[int, Tensor] = {}
    for number, parts in enumerate(inputs):
        by_shape[parts[0][0].shape].append(number)
    for shape, numbers in by_shape.items():
        count = max(1, _BATCH_ELEMENTS // math.prod(shape))
        for batch in (numbers[start : start + count] for start in range(0, len(numbers), count)):
            wholes = inputs[batch[0]][0][1].new_empty(len(batch), *shape)
            for whole, number in zip(wholes, batch, strict=True):
                for box, values in inputs[number]:
                    box.of_whole(whole).copy_(values)
            results.update(zip(batch, function(wholes), strict=True))
    return [results[number] for number in range(len(inputs))]
