"""Where one of megalm's tensors lies in a tensor of another format."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from mpu import Box


@dataclass(frozen=True)
class Place:
    """Where one of megalm's tensors lies in the stored tensor `name`.

    part, parts: the stored tensor fuses `parts` equal blocks of rows, of which this is number `part`.
    sizes: in place of `parts`, the number of rows of each part. The pattern repeats if the tensors have more rows, as
        when they are fused head by head.
    unused: the number of rows before the first part.
    as_row: a vector is stored as a matrix of one row.
    expert: the stored tensor stacks all experts along a first axis. It is this one's index, and their number.
    """

    name: str
    transposed: bool = False
    part: int = 0
    parts: int = 1
    sizes: tuple[int, ...] = ()
    unused: int = 0
    as_row: bool = False
    expert: tuple[int, int] | None = None

    def _pattern(self, rows: int) -> tuple[int, ...]:
        return self.sizes or (rows,) * self.parts

    def _stacked(self) -> tuple[int, int] | None:
        return (0, 1) if self.as_row else self.expert

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape:
            return ()
        sizes, stacked = self._pattern(shape[0]), self._stacked()
        whole = (self.unused + shape[0] // sizes[self.part] * sum(sizes), *shape[1:])
        whole = whole[::-1] if self.transposed else whole
        return whole if stacked is None else (stacked[1], *whole)

    def _locate(self, box: "Box") -> tuple[tuple[slice, ...], slice | list[int]]:
        """The smallest slices of the stored tensor that hold `box`, and the box's rows within them."""
        sizes, stacked = self._pattern(box.shape[0]), self._stacked()

        def stored_row(row: int) -> int:
            turn, within = divmod(row, sizes[self.part])
            return self.unused + turn * sum(sizes) + sum(sizes[: self.part]) + within

        own = range(box.offset[0], box.offset[0] + box.size[0])
        first, stop = stored_row(own[0]), stored_row(own[-1]) + 1
        rows = slice(None) if stop - first == len(own) else [stored_row(row) - first for row in own]
        others = (
            slice(start, start + size) for start, size in zip(box.offset[1:], box.size[1:], strict=True)
        )
        slices = (slice(first, stop), *others)
        slices = slices[::-1] if self.transposed else slices
        return slices if stacked is None else (slice(stacked[0], stacked[0] + 1), *slices), rows

    def _as_ours(self, sliced: "Tensor") -> "Tensor":
        sliced = sliced if self._stacked() is None else sliced[0]
        return sliced.t() if self.transposed else sliced

    def read(self, box: "Box", read_slices: "Callable[[tuple[slice, ...]], Tensor]") -> "Tensor":
        """The values of `box`, which must not be empty. `read_slices` reads a part of the stored tensor."""
        if not box.shape:
            return read_slices(())
        slices, rows = self._locate(box)
        return self._as_ours(read_slices(slices))[rows]

    def write(self, box: "Box", values: "Tensor", stored: "Tensor") -> None:
        """Copy the `values` of `box` into the whole `stored` tensor."""
        if not box.shape:
            stored.copy_(values)
            return
        slices, rows = self._locate(box)
        self._as_ours(stored[slices])[rows] = values
