"""Stand-ins for all but ranks 0 and 1 of a job that is too large for this machine.

Ranks 0 and 1 are real processes on torch's fake process group, which moves no tensors. Rank 1 is a leaf of the World's
tree, as half of all ranks are, and rank 0 is its parent. Each absent rank says what rank 1 has said, except that it
writes its own files in a save, so that the checkpoint is that of a job of the full size.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  It registers the backend.
from control_plane_meter import uncharged

from megalm.checkpoint import saving
from megalm.contracts import Shard
from megalm.runtime.launch.status_store import StatusStore
from megalm.runtime.polling import poll
from megalm.runtime.tree import Tree

PRESENT = 2


def use_fake_process_groups() -> None:
    join, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda backend, **options: join("fake", **options)
    dist.new_group = lambda **options: new_group(**{**options, "backend": "fake"})


class AbsentRanks:
    """Takes over the tree's messages in a present rank. Only one of its threads may use a World at a time."""

    def __init__(self, rank: int, size: int, inboxes: Sequence[SimpleQueue]) -> None:
        self._rank, self._size, self._inboxes = rank, size, inboxes
        self._receipts: dict[int, Any] = {}
        reduce_over_tree, own_pieces, write_pieces = Tree.reduce, saving.own_pieces, saving.write_pieces

        def reduce_and_note(tree: Tree, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
            self._combine = combine
            return reduce_over_tree(tree, value, combine)

        def own_pieces_and_note(shards: Mapping[str, Sequence[Shard]]) -> Any:
            self._shards = shards
            return own_pieces(shards)

        def write_for_all(folder: Path, rank: int, pieces: Any, tick: Callable[[], None]) -> Any:
            with uncharged():
                for absent in range(PRESENT, size):
                    theirs = own_pieces(self._shards_of(absent))
                    self._receipts[absent] = write_pieces(folder, absent, theirs, tick)
            return write_pieces(folder, rank, pieces, tick)

        Tree._send = lambda tree, text, rank: inboxes[rank].put(text) if rank < PRESENT else None
        Tree._receive = lambda tree, rank: self._receive(tree, rank)
        if rank == 0:
            Tree.reduce, saving.own_pieces, saving.write_pieces = (
                reduce_and_note,
                own_pieces_and_note,
                write_for_all,
            )

    def _shards_of(self, rank: int) -> dict[str, list[Shard]]:
        """Without a sharded optimizer, each rank has a copy of all that rank 0 has, and generators of its own."""

        def theirs(shard: Shard) -> Shard:
            if shard.copies > 1:
                return replace(shard, copy=rank)
            return replace(
                shard, box=replace(shard.box, name=shard.box.name.replace("rank0.", f"rank{rank}."))
            )

        return {section: list(map(theirs, shards)) for section, shards in self._shards.items()}

    def _receive(self, tree: Tree, source: int) -> bytes:
        if source < PRESENT:
            self._last_message = self._inboxes[self._rank].get()
            return self._last_message
        with uncharged():
            (subtree,) = [ranks for ranks in tree.subtrees if ranks.start == source]
            said = json.loads(self._last_message)
            is_receipt = isinstance(said, list) and isinstance(said[0], dict) and "files" in said[0]
            values = [[self._receipts.pop(rank)] if is_receipt else said for rank in subtree]
            return json.dumps(reduce(self._combine, values)).encode()


def answer_for_absent_ranks(status_store: StatusStore, size: int, timeout: float) -> None:
    """Answer the roll call as rank 0 does, which waits for a peer."""
    state = poll(lambda: status_store.answers().get(0), timeout)
    for rank in range(PRESENT, size):
        status_store.answer(rank, state)
        status_store.count_dumps(add=1)
