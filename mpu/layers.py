"""Column-parallel and row-parallel linear layers. A column layer feeds a row layer with no collective between them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mpu.fast_paths import OVERLAPPED_COLLECTIVES
from mpu.groups import get_model_parallel_rank, get_model_parallel_world_size
from mpu.linear_function import REPLICATED, SEQUENCE_SHARD, linear
from mpu.mappings import (
    gather_from_model_parallel_region,
    scatter_to_model_parallel_region,
)
from mpu.shards import InitMethod, ShardedModule, Span
from mpu.tensors import divide


def even_spans(total: int, stride: int = 1, part: str | None = None) -> list[Span]:
    """This rank's shard of each of `stride` equal sections."""
    section = divide(total, stride)
    size = divide(section, get_model_parallel_world_size())
    return [Span(total, i * section + get_model_parallel_rank() * size, size, part) for i in range(stride)]


class ColumnParallelLinear(ShardedModule):
    """The linear layer y = x W^T + b, with its outputs sharded over the tensor-parallel ranks.

    With `stride` n, the outputs are n equal sections, and a rank holds a shard of each. `parts` does the same for
    sections with their own names and sizes, such as {"query": 8, "key": 4, "value": 4}. They are initialized and
    saved as if they were separate layers beside this one.

    Set the attribute `fp8` to run its matmuls in fp8 while it trains, and `overlap` to run them in pieces beside
    their collectives.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    fp8 = False
    overlap = False

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        *,
        parts: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        if parts is None:
            spans = even_spans(output_size, stride)
        elif sum(parts.values()) == output_size and stride == 1:
            spans = [span for part, size in parts.items() for span in even_spans(size, part=part)]
        else:
            raise ValueError(f"The parts {dict(parts)} must add up to {output_size} outputs, with stride 1")
        self.input_size = input_size
        self.output_size = output_size
        self.gather_output = gather_output
        self._section_sizes = [span.size for span in spans]
        self.output_size_per_partition = sum(self._section_sizes)
        self._add_shard("weight", (self.output_size_per_partition, input_size), 0, spans)
        if bias:
            self._add_shard("bias", (self.output_size_per_partition,), 0, spans)
        else:
            self.register_parameter("bias", None)
        whole = self._initialize_weight(init_method)
        self.master_weight = whole if keep_master_weight_for_test else None

    def forward(self, x: Tensor, *, sequence_parallel: bool = False) -> Tensor:
        """With `sequence_parallel`, `x` is a sequence shard of [batch, seq, inputs], and is all-gathered first."""
        fp8 = self.fp8 and self.training
        if get_model_parallel_world_size() == 1:
            return linear(x, self.weight, self.bias, fp8=fp8)
        held_as = SEQUENCE_SHARD if sequence_parallel else REPLICATED
        y = linear(x, self.weight, self.bias, held_as=held_as, overlap=_overlaps(self), fp8=fp8)
        if not self.gather_output:
            return y
        sections = [gather_from_model_parallel_region(part) for part in y.split(self._section_sizes, dim=-1)]
        return sections[0] if len(sections) == 1 else torch.cat(sections, dim=-1)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, gather_output={self.gather_output}"


class RowParallelLinear(ShardedModule):
    """The linear layer y = x W^T + b, with its inputs sharded over the tensor-parallel ranks and its bias replicated.

    Set the attribute `fp8` to run its matmuls in fp8 while it trains, and `overlap` to run them in pieces beside
    their collectives.
    """

    weight: nn.Parameter
    fp8 = False
    overlap = False

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.output_size = output_size
        self.input_is_parallel = input_is_parallel
        self._stride = stride
        self.input_size_per_partition = divide(input_size, get_model_parallel_world_size())
        shape = (output_size, self.input_size_per_partition)
        self._add_shard("weight", shape, 1, even_spans(input_size, stride))
        self.bias = nn.Parameter(torch.zeros(output_size)) if bias else None
        whole = self._initialize_weight(init_method)
        self.master_weight = whole if keep_master_weight_for_test else None

    def forward(self, x: Tensor, *, sequence_parallel: bool = False) -> Tensor:
        """All-reduce the result or, with `sequence_parallel`, reduce-scatter it along the sequence.

        In the second case, the tensor ranks must sum the bias's gradient.
        """
        fp8 = self.fp8 and self.training
        if get_model_parallel_world_size() == 1:
            return linear(x, self.weight, self.bias, fp8=fp8)
        if not self.input_is_parallel:
            x = scatter_to_model_parallel_region(x.unflatten(-1, (self._stride, -1))).flatten(-2)
        summed_as = SEQUENCE_SHARD if sequence_parallel else REPLICATED
        y = linear(x, self.weight, summed_as=summed_as, overlap=_overlaps(self), fp8=fp8)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, input_is_parallel={self.input_is_parallel}"


def _overlaps(layer: ColumnParallelLinear | RowParallelLinear) -> bool:
    return layer.overlap and layer.training and OVERLAPPED_COLLECTIVES.enabled
