"""Megatron's mixed precision in flat buffers: working weights, fp32 gradient buckets and fp32 master weights."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from fp16.bucket_layout import BucketLayout, bucket_capacity, plan_buckets, row_length
from fp16.masters import follow_edits


class BucketMember(NamedTuple):
    """A trained parameter, and the ranks that sum its gradient. Only members of one `kind` share a bucket."""

    name: str
    parameter: Tensor
    group: dist.ProcessGroup | None = None
    kind: Hashable = None


@dataclass(eq=False)
class _Slot:
    """A parameter's views of its bucket. The `master` covers the parameter's `rows`, or all of it."""

    name: str
    parameter: Tensor
    bucket: "_Bucket"
    grad: Tensor
    master: Tensor
    master_grad: Tensor
    rows: range | None
    used: bool = False


@dataclass(eq=False)
class _Bucket:
    """Flat buffers of one layout. With an unsharded fp32 model there are only the gradients."""

    group: dist.ProcessGroup | None
    sharded: bool
    grads: Tensor
    weights: Tensor | None = None
    own_weights: Tensor | None = None  # This rank's shard of `weights`.
    masters: Tensor | None = None  # The same in fp32.
    slots: list[_Slot] = field(default_factory=list)
    awaited: set[_Slot] = field(default_factory=set)
    reducing: list[dist.Work] | None = None
    gathering: list[dist.Work] = field(default_factory=list)


class GradientBuckets:
    """Sums gradients over micro-batches and ranks in flat fp32 buckets. It is the `masters` of an `FP16_Optimizer`.

    members: in the order of the forward pass. Half parameters, and all if `shard` is set, are moved into flat
        buffers. Build the optimizer from `master_of` each.
    shard: reduce-scatter the gradients, keep master weights for this rank's shard only, and all-gather the updated
        weights. Call `wait_for_weights` before reading them.
    direct: let mpu's layers add to the buckets themselves, through each weight's `main_grad`.

    Run each micro-batch's forward and backward pass within `accumulating`. Gradients are summed, never averaged.
    """

    def __init__(self, members: Sequence[BucketMember], *, shard: bool = False, direct: bool = True) -> None:
        self.follows_edits = True  # Where nothing edits the weights, turning this off saves a pass over them.
        self._direct = direct
        self._slots: dict[Tensor, _Slot] = {}
        self._accumulating = self._reduced = False
        self._finishing: Collection[Tensor] = ()  # The parameters whose last backward pass is running.
        self._started = 0  # So many buckets have begun their reduction. All ranks keep to one order.
        ranks = [1 if member.group is None else member.group.size() for member in members]
        layouts = plan_buckets(
            [member.parameter.shape for member in members],
            [(member.kind, member.group, member.parameter.dtype) for member in members],
            [
                count if shard and member.parameter.dim() else 1
                for member, count in zip(members, ranks, strict=True)
            ],
            bucket_capacity(max(ranks, default=1)),
        )
        self._buckets = [self._allocate(layout, members) for layout in layouts]
        for bucket in self._buckets:
            bucket.awaited = set(bucket.slots)
        self._has_replicas = any(bucket.group is not None for bucket in self._buckets)
        self._hooks = [
            hook
            for parameter, slot in self._slots.items()
            for hook in (
                parameter.register_hook(partial(self._before_accumulation, slot)),
                parameter.register_post_accumulate_grad_hook(partial(self._after_accumulation, slot)),
            )
        ]

    @torch.no_grad()
    def _allocate(self, layout: BucketLayout, members: Sequence[BucketMember]) -> _Bucket:
        _, first, group, _ = members[next(iter(layout.offsets))]
        wide = torch.promote_types(first.dtype, torch.float32)
        group = group if group is not None and group.size() > 1 else None
        bucket = _Bucket(group, layout.shards > 1, first.new_zeros(layout.size, dtype=wide))
        shard = group.rank() if group is not None and bucket.sharded else 0
        if bucket.sharded or first.dtype != wide:
            bucket.weights = first.new_zeros(layout.size)
            for index, offset in layout.offsets.items():
                parameter = members[index].parameter
                parameter.data = _view(bucket.weights, offset, parameter.shape).copy_(parameter)
            bucket.own_weights = bucket.weights.narrow(0, shard * layout.shard_size, layout.shard_size)
            bucket.masters = bucket.own_weights.to(wide)

        for index, offset in layout.offsets.items():
            name, parameter, *_ = members[index]
            rows = layout.rows_in_shard(index, parameter.shape, shard) if bucket.sharded else None
            if bucket.masters is None:  # Fused optimizers need a gradient with its parameter's strides.
                strides = torch.empty_like(parameter, device="meta").stride()
                master, grad = parameter, bucket.grads.as_strided(parameter.shape, strides, offset)
            else:
                grad = _view(bucket.grads, offset, parameter.shape)
                shape, start = parameter.shape, offset
                if rows is not None:
                    shape = torch.Size([len(rows), *shape[1:]])
                    start = offset + rows.start * row_length(shape) - shard * layout.shard_size if rows else 0
                master = _view(bucket.masters, start, shape).detach().requires_grad_()
                vars(master).update(vars(parameter), sharded_over=group if bucket.sharded else None)
            master_grad = grad if rows is None else grad[rows.start : rows.stop]
            slot = _Slot(name, parameter, bucket, grad, master, master_grad, rows)
            bucket.slots.append(slot)
            self._slots[parameter] = slot
        return bucket

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that has a separate master, with that master."""
        return [(own, slot.master) for own, slot in self._slots.items() if slot.master is not own]

    def master_of(self, parameter: Tensor) -> tuple[Tensor, range | None]:
        """The fp32 tensor that the optimizer updates, and which rows of the parameter it is if it is a shard."""
        slot = self._slots[parameter]
        return slot.master, slot.rows

    def clear_gradients(self) -> None:
        """Zero the buckets before a step's first micro-batch."""
        self._started, self._reduced = 0, False
        for bucket in self._buckets:
            _wait(bucket.reducing or [])
            bucket.reducing, bucket.awaited = None, set(bucket.slots)
            bucket.grads.zero_()
        for slot in self._slots.values():
            slot.used = False
            slot.parameter.grad = _grad_for_autograd(slot)

    @contextmanager
    def accumulating(self, last: bool = False) -> Iterator[None]:
        """Put around forward and backward passes whose gradients belong in the buckets.

        `last` promises a single backward pass, and no other after it. A bucket is then reduced while that pass
        goes on, as soon as all its parameters have had their last use and the buckets before it have started.
        """
        self._accumulating, self._finishing = True, self._slots if last else ()
        for parameter, slot in self._slots.items() if self._direct else ():
            vars(parameter)["main_grad"] = slot.grad.data
        try:
            yield
        finally:
            self._accumulating, self._finishing = False, ()
            for parameter in self._slots if self._direct else ():
                del vars(parameter)["main_grad"]

    @contextmanager
    def finishing(self, parameters: Collection[Tensor]) -> Iterator[None]:
        """Within `accumulating`, put it around the last pass that adds to the gradients of these parameters.

        A pipeline does so for each of its stages. Their buckets are reduced as they are completed.
        """
        self._finishing = parameters
        yield
        self._finishing = ()
        self._complete(self._slots[parameter] for parameter in parameters if parameter in self._slots)

    @contextmanager
    def without_reduction(self) -> Iterator[dict[str, Tensor]]:
        """Keep the gradients of the passes in the block on this rank. It yields their buffers, by name."""
        has_replicas, self._has_replicas = self._has_replicas, False
        try:
            yield {slot.name: slot.grad for slot in self._slots.values()}
        finally:
            self._has_replicas = has_replicas

    def add_last_gradients(self, deferred: Iterable[mpu.DeferredGradient]) -> None:
        """Add the weight gradients that are still deferred when a step's last backward pass has ended.

        They are added weight by weight, and not micro-batch by micro-batch, so that the first buckets are complete
        early and are reduced beside the remaining matmuls. Each weight still gets its own in the given order.
        """
        by_address = defaultdict(list)
        for main_grad, add in deferred:
            by_address[main_grad.data_ptr()].append(add)
        for bucket in self._buckets:
            for slot in bucket.slots:
                additions = by_address.pop(slot.grad.data_ptr(), []) if slot.grad.numel() else []
                while additions:  # Each one's operands are freed as soon as it is done.
                    additions.pop(0)()
                self._complete([slot])
        assert not by_address, "A deferred gradient belongs to no bucket."

    def _before_accumulation(self, slot: _Slot, grad: Tensor | None) -> None:
        """Autograd calls this once all uses of the parameter are done, with None if they all went to `main_grad`."""
        if not self._accumulating:
            return
        if slot.bucket.reducing is not None and slot.bucket.group is not None:
            raise RuntimeError(
                f"{slot.name} got a second gradient after its bucket was reduced. Use a parameter in only one "
                "reentrant checkpoint, or checkpoint with use_reentrant=False."
            )
        slot.used |= self._direct or grad is not None
        if grad is None and self._direct:
            self._mark_complete(slot)

    def _after_accumulation(self, slot: _Slot, parameter: Tensor) -> None:
        if not self._accumulating:
            return
        if parameter.grad is not None and parameter.grad is not slot.grad:
            slot.grad.add_(parameter.grad)
            parameter.grad = _grad_for_autograd(slot)
        self._mark_complete(slot)

    def _mark_complete(self, slot: _Slot) -> None:
        if slot.parameter in self._finishing and not mpu.weight_gradients_are_deferred():
            self._complete([slot])

    def _complete(self, slots: Iterable[_Slot]) -> None:
        """These gradients get no more additions. Start the reductions that were waiting for them."""
        if not self._has_replicas:
            return
        for slot in slots:
            slot.bucket.awaited.discard(slot)
        while self._started < len(self._buckets) and not self._buckets[self._started].awaited:
            self._start_next_reduction()

    def _start_next_reduction(self) -> None:
        bucket = self._buckets[self._started]
        self._started += 1
        if bucket.group is None:
            bucket.reducing = []
        elif bucket.sharded:
            bucket.reducing = mpu.start_reduce_scatter(bucket.grads, bucket.group)
        else:
            bucket.reducing = [dist.all_reduce(bucket.grads, group=bucket.group, async_op=True)]

    def take_gradients(self, last: bool) -> None:
        """After the `last` micro-batch, finish the reductions and give each master its gradient."""
        if not last or self._reduced:
            return
        while self._started < len(self._buckets):
            self._start_next_reduction()
        for bucket in self._buckets:
            _wait(bucket.reducing or [])
        for slot in self._slots.values():
            slot.parameter.grad = None  # Beyond this rank's shard, the bucket holds only partial sums.
            slot.master.grad = slot.master_grad if slot.parameter.requires_grad else None
        self._reduced = True

    def unused_parameters(self) -> list[Tensor]:
        """Those that have had no gradient on this rank since the last `clear_gradients`."""
        return [parameter for parameter, slot in self._slots.items() if not slot.used]

    @torch.no_grad()
    def follow_model(self) -> None:
        """Adopt working weights that were changed behind the optimizer's back, as by loading or pruning them."""
        for parameter, slot in self._slots.items() if self.follows_edits else ():
            if slot.master.dtype != parameter.dtype:
                own = parameter if slot.rows is None else parameter[slot.rows.start : slot.rows.stop]
                follow_edits(slot.master, own)

    @torch.no_grad()
    def update_model(self) -> None:
        """Round the masters into the working weights, and start all-gathering those in the forward pass's order."""
        self.wait_for_weights()
        for bucket in reversed(self._buckets):
            if bucket.own_weights is not None and bucket.masters is not bucket.own_weights:
                assert bucket.masters is not None
                bucket.own_weights.copy_(bucket.masters)
            if bucket.sharded:
                assert bucket.weights is not None and bucket.group is not None
                bucket.gathering = mpu.start_all_gather(bucket.weights, bucket.group)

    def wait_for_weights(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Wait until these parameters, or all, have been gathered. On a GPU, only the stream waits."""
        if parameters is None:
            buckets: Iterable[_Bucket] = self._buckets
        else:
            buckets = (self._slots[own].bucket for own in parameters if own in self._slots)
        for bucket in buckets:
            _wait(bucket.gathering)

    def close(self) -> None:
        """Finish all-gathers that are under way, and let go of the parameters."""
        self.wait_for_weights()
        for hook in self._hooks:
            hook.remove()
        for parameter in self._slots:
            parameter.grad = None


def _view(flat: Tensor, offset: int, shape: torch.Size) -> Tensor:
    return flat.narrow(0, offset, shape.numel()).view(shape)


def _grad_for_autograd(slot: _Slot) -> Tensor | None:
    """Autograd adds into the bucket by itself if the types match. A half gradient is added by a hook."""
    return slot.grad if slot.grad.dtype == slot.parameter.dtype else None


def _wait(works: list[dist.Work]) -> None:
    while works:
        works.pop(0).wait()
