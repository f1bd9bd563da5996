"""Samples addressed by index: splits, packed windows and blends. See docs/sampling.md."""

from data_utils.sampling._blend import Blend
from data_utils.sampling._parts import Corpus, CorpusPart, split_corpus
from data_utils.sampling._windows import IGNORE_INDEX, PackedWindows

__all__ = ["IGNORE_INDEX", "Blend", "Corpus", "CorpusPart", "PackedWindows", "split_corpus"]
