"""One rank's gradient buckets under the DDP backend, laid out exactly as in a real run."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fp16.bucket_layout import bucket_capacity, plan_buckets, row_length


class Member(NamedTuple):
    """A trained parameter's local shape. Only parameters of the same `kind` share a bucket.

    A `partial` gradient is also summed over the tensor group. `shared` is how many pipeline ranks hold the
    parameter.
    """

    shape: tuple[int, ...]
    kind: Hashable
    expert: bool
    partial: bool
    shared: int


class Summed(NamedTuple):
    """The gradient elements that a rank all-reduces over these two groups after the data-parallel reduction.

    `pipeline` weights each element by the fraction that is sent, because the groups of stages differ in size.
    """

    tensor: float
    pipeline: float


class Buckets(NamedTuple):
    """Element counts, including padding. A rank's optimizer updates `updated`. `summed` has each distinct shard."""

    dense: int
    expert: int
    updated: int
    summed: frozenset[Summed]


def lay_out_buckets(members: Sequence[Member], shards: int, expert_shards: int) -> Buckets:
    """Lay out `members`, which are in forward order, in buckets that are sharded over these numbers of ranks."""
    layouts = plan_buckets(
        [member.shape for member in members],
        [(member.kind, member.expert) for member in members],
        [(expert_shards if member.expert else shards) if member.shape else 1 for member in members],
        bucket_capacity(shards),
    )
    sizes, updated = {False: 0, True: 0}, 0
    tensor: Counter[int | None] = Counter()  # Keyed by shard, or by None for unsharded buckets.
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
    common = Summed(tensor.pop(None, 0), pipeline.pop(None, 0))
    summed = {Summed(common.tensor + tensor[shard], common.pipeline + pipeline[shard]) for shard in pipeline}
    return Buckets(sizes[False], sizes[True], updated, frozenset(summed or {common}))
