"""Embedding tables that are sharded by token or by feature."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu.groups import get_model_parallel_rank, get_model_parallel_world_size
from mpu.layers import even_spans
from mpu.linear_function import linear
from mpu.mappings import (
    copy_to_model_parallel_region,
    gather_from_model_parallel_region,
    reduce_from_model_parallel_region,
)
from mpu.shards import InitMethod, ShardedModule, Span
from mpu.tensors import check_token_ids, sum_dtype
from mpu.weight_gradients import main_grad_of


class _Lookup(torch.autograd.Function):
    """Adds each token's gradient to its row of `main_grad`, so that no second gradient of the table's size exists."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, main_grad: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.main_grad = main_grad
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        (ids,), total = ctx.saved_tensors, ctx.main_grad.data
        total.index_add_(0, ids.reshape(-1), grad.reshape(-1, grad.shape[-1]).to(total.dtype))
        return None, None, None


def _look_up(ids: Tensor, weight: Tensor) -> Tensor:
    main_grad = None if torch.compiler.is_compiling() else main_grad_of(weight)
    return F.embedding(ids, weight) if main_grad is None else _Lookup.apply(ids, weight, main_grad)


class VocabParallelEmbedding(ShardedModule):
    """An embedding in which each tensor rank holds a range of the vocabulary.

    Any vocabulary size works, because every shard is padded with zero rows to a multiple of `pad_to_multiple_of`. The
    padding is not saved, and its ids are refused. A `bias` is added to the result of `logits`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: InitMethod = nn.init.xavier_normal_,
        *,
        pad_to_multiple_of: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        granule = get_model_parallel_world_size() * pad_to_multiple_of
        rows = math.ceil(num_embeddings / granule) * pad_to_multiple_of
        self.num_embeddings_per_partition = rows
        self.vocab_start_index = min(get_model_parallel_rank() * rows, num_embeddings)
        self.vocab_end_index = min(self.vocab_start_index + rows, num_embeddings)
        span = Span(num_embeddings, self.vocab_start_index, self.vocab_end_index - self.vocab_start_index)
        self._add_shard("weight", (rows, embedding_dim), 0, [span])
        if bias:
            self._add_shard("bias", (rows,), 0, [span])
        else:
            self.register_parameter("bias", None)
        self._initialize_weight(init_method)

    def forward(self, ids: Tensor) -> Tensor:
        """Look up `ids`, and all-reduce so that every tensor rank has all their vectors."""
        check_token_ids(ids, self.num_embeddings)
        if get_model_parallel_world_size() == 1:
            return _look_up(ids, self.weight)
        elsewhere = (ids < self.vocab_start_index) | (ids >= self.vocab_end_index)
        rows = _look_up((ids - self.vocab_start_index).masked_fill(elsewhere, 0), self.weight)
        return reduce_from_model_parallel_region(rows.masked_fill(elsewhere.unsqueeze(-1), 0))

    def logits(self, hidden: Tensor) -> Tensor:
        """Use the table as an output head, and return the unsharded logits [..., num_embeddings].

        They are fp32 even if the table is in half precision, because bf16 would round GPT-2's logits, which lie near
        -82, to steps of 0.5.
        """
        hidden = copy_to_model_parallel_region(hidden)
        local = linear(hidden, self.weight, self.bias, out_dtype=sum_dtype(hidden))
        return gather_from_model_parallel_region(local)[..., : self.num_embeddings]

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class ParallelEmbedding(ShardedModule):
    """An embedding in which each tensor rank holds a shard of every token's features."""

    weight: nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: InitMethod = nn.init.xavier_normal_,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        spans = even_spans(embedding_dim)
        self._add_shard("weight", (num_embeddings, spans[0].size), 1, spans)
        whole = self._initialize_weight(init_method)
        self.master_weight = whole if keep_master_weight_for_test else None

    def forward(self, ids: Tensor) -> Tensor:
        """Look up `ids`, and all-gather the features."""
        check_token_ids(ids, self.num_embeddings)
        return gather_from_model_parallel_region(_look_up(ids, self.weight))
