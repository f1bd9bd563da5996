"""Samples addressed by index: splits, windows and blends. See docs/sampling.md."""

from data_utils.sampling._assignment import stable_assignment
from data_utils.sampling._blend import Blend, RowStreams
from data_utils.sampling._documents import DocumentWindows, StreamWindows
from data_utils.sampling._parts import Corpus, CorpusPart, split_corpus
from data_utils.sampling._permutation import permute, shuffle_key
from data_utils.sampling._schedule import Schedule
from data_utils.sampling._selection import RunningTotal, Selection
from data_utils.sampling._weights import whole_weights
from data_utils.sampling._windows import IGNORE_INDEX, PackedWindows, Windows

__all__ = [
    "IGNORE_INDEX",
    "Blend",
    "Corpus",
    "CorpusPart",
    "DocumentWindows",
    "PackedWindows",
    "RowStreams",
    "RunningTotal",
    "Schedule",
    "Selection",
    "StreamWindows",
    "Windows",
    "permute",
    "shuffle_key",
    "split_corpus",
    "stable_assignment",
    "whole_weights",
]
