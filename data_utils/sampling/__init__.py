"""Samples addressed by index: splits, windows and blends. See docs/sampling.md."""

# ruff: noqa: F401
from data_utils.sampling.assignment import stable_assignment
from data_utils.sampling.blend import Blend, RowStreams
from data_utils.sampling.conversations import ConversationWindows
from data_utils.sampling.documents import DocumentWindows, StreamWindows
from data_utils.sampling.parts import Corpus, CorpusPart, split_corpus
from data_utils.sampling.permutation import permute, shuffle_key
from data_utils.sampling.schedule import Schedule
from data_utils.sampling.selection import RunningTotal, Selection
from data_utils.sampling.weights import integer_weights
from data_utils.sampling.windows import IGNORE_INDEX, PackedWindows, Windows
