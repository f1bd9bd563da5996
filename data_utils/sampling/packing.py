"""Packing whole items into rows of a fixed size, by best-fit decreasing."""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return the row of each item. Every length must lie from 1 to `capacity`.

    The items go from the longest to the shortest, each into the fullest row that has room for it. The rows are
    then numbered in the order of their longest items, so that the first rows are no longer than the others.
    """
    rows_with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # The keys of `rows_with_room` that have rows, sorted.
    longest_items: list[int] = []
    rows = np.empty(len(lengths), np.int64)
    order = np.argsort(-lengths, kind="stable")
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room = len(longest_items), capacity
            longest_items.append(item)
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        rows[item] = row
        if room := room - length:
            if not rows_with_room[room]:
                insort(rooms, room)
            rows_with_room[room].append(row)
    return np.argsort(np.argsort(longest_items))[rows]
