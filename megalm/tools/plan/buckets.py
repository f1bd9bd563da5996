"""The default backend's gradient buckets on one rank, laid out as a run lays them out."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fp16.bucket_layout import bucket_capacity, plan_buckets, row_length


class Member(NamedTuple):
    """A trained parameter's local shape. Only those of one `kind` share a bucket.

    `partial` gradients are summed over the tensor group too, and `shared` counts the pipeline's ranks that have it.
    """

    shape: tuple[int, ...]
    kind: Hashable
    expert: bool
    partial: bool
    shared: int


class Summed(NamedTuple):
    """The gradient elements that a rank all-reduces after the data-parallel sum.

    `pipeline` weighs each by the share of it that is sent, since the groups of stages differ in size.
    """

    tensor: float
    pipeline: float


class Buckets(NamedTuple):
    """Elements with their padding. A rank updates `updated` of them. `summed` has each kind of shard once."""

    dense: int
    expert: int
    updated: int
    summed: frozenset[Summed]


def lay_out_buckets(members: Sequence[Member], shards: int, expert_shards: int) -> Buckets:
    """`members` are in the order of the forward pass."""
    layouts = plan_buckets(
        [member.shape for member in members],
        [(member.kind, member.expert) for member in members],
        [(expert_shards if member.expert else shards) if member.shape else 1 for member in members],
        bucket_capacity(shards),
    )
    sizes, updated = {False: 0, True: 0}, 0
    tensor: Counter[int | None] = Counter()  # By shard. None stands for what every rank has whole.
    pipeline: dict[int | None, float] = {}
    for layout in layouts:
        sizes[members[next(iter(layout.offsets))].expert] += layout.size
        updated += layout.shard_size
        for index, start in layout.offsets.items():
            shape, _, _, partial, shared = members[index]
            if not partial and shared == 1:
                continue
            stop = start + row_length(shape) * (shape[0] if shape else 1)
            for shard in range(start // layout.shard_size, -(-stop // layout.shard_size)):
                count = min(stop, (shard + 1) * layout.shard_size) - max(start, shard * layout.shard_size)
                owner = shard if layout.shards > 1 else None
                tensor[owner] += count * partial
                pipeline[owner] = pipeline.get(owner, 0) + count * (shared - 1) / shared
    whole = Summed(tensor.pop(None, 0), pipeline.pop(None, 0))
    summed = {Summed(whole.tensor + tensor[shard], whole.pipeline + pipeline[shard]) for shard in pipeline}
    return Buckets(sizes[False], sizes[True], updated, frozenset(summed or {whole}))
