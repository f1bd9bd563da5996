"""Which parameters share a flat bucket, where each lies in it, and which rows of it a rank's shard covers."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

_ALIGNMENT = (
    64  # In elements. Kernels and collectives are fastest on addresses that are multiples of 128 bytes.
)
_LARGEST_SHARED_GRANULE = 2**14


def bucket_capacity(ranks: int) -> int:
    """In elements. A bucket must be large enough to use the whole bandwidth, even when it is cut for many ranks."""
    return max(2**25, 2**20 * ranks)


def row_length(shape: Sequence[int]) -> int:
    return max(1, math.prod(shape[1:]))


@dataclass
class BucketLayout:
    """`offsets` maps the index of each parameter in the bucket to the element at which it starts.

    The bucket is cut into `shards` equal parts, and every cut falls between two rows. So a rank holds one block of
    rows of each parameter, as under FSDP, and optimizers that need rows or whole matrices can find their parts.
    """

    kind: Hashable
    shards: int
    offsets: dict[int, int] = field(default_factory=dict)
    granule: int = _ALIGNMENT  # A multiple of every parameter's row length.
    end: int = 0

    @property
    def shard_size(self) -> int:
        return math.ceil(self.end / (self.shards * self.granule)) * self.granule

    @property
    def size(self) -> int:
        return self.shard_size * self.shards

    def _granule_of(self, shape: Sequence[int]) -> int:
        return math.lcm(_ALIGNMENT, row_length(shape)) if self.shards > 1 else _ALIGNMENT

    def suits(self, shape: Sequence[int]) -> bool:
        """Rows of unrelated lengths would need a huge granule, and so much padding."""
        own = self._granule_of(shape)
        return math.lcm(own, self.granule) <= max(own, self.granule, _LARGEST_SHARED_GRANULE)

    def add(self, index: int, shape: Sequence[int]) -> None:
        own = self._granule_of(shape)
        self.offsets[index] = math.ceil(self.end / own) * own
        self.end = self.offsets[index] + math.prod(shape)
        self.granule = math.lcm(self.granule, own)

    def rows_in_shard(self, index: int, shape: Sequence[int], shard: int) -> range:
        """The rows of a parameter that lie in a shard. There may be none."""
        start, stop = (
            min(max(0, (cut * self.shard_size - self.offsets[index]) // row_length(shape)), shape[0])
            for cut in (shard, shard + 1)
        )
        return range(start, stop)


def plan_buckets(
    shapes: Sequence[Sequence[int]], kinds: Sequence[Hashable], shards: Sequence[int], capacity: int
) -> list[BucketLayout]:
    """Buckets of about `capacity` elements for parameters that are listed in the order of the forward pass.

    Only parameters of one kind share a bucket, and `shards` must be the same for all of a kind. The result is in
    the order in which the backward pass completes the buckets.
    """
    buckets: list[BucketLayout] = []
    for index in reversed(range(len(shapes))):
        shape, kind = shapes[index], (kinds[index], shards[index])
        with_room = (own for own in buckets if own.kind == kind and own.end < capacity and own.suits(shape))
        if (bucket := next(with_room, None)) is None:
            buckets.append(bucket := BucketLayout(kind, shards[index]))
        bucket.add(index, shape)
    return sorted(buckets, key=lambda bucket: min(bucket.offsets), reverse=True)
