"""From text files to training batches. These names are the public API, and the modules below are private."""

from data_utils.errors import DataError
from data_utils.indexed import CorpusWriter, IndexedCorpus, merge_corpora
from data_utils.prefetch import Prefetcher
from data_utils.preparation import open_corpus, prepare
from data_utils.readers import ReadOptions
from data_utils.sampling import (
    IGNORE_INDEX,
    Blend,
    DocumentWindows,
    PackedWindows,
    RowStreams,
    StreamWindows,
    split_corpus,
)
from data_utils.tokenization import Tokenizer, load_tokenizer, train_tokenizer

__all__ = [
    "IGNORE_INDEX",
    "Blend",
    "CorpusWriter",
    "DataError",
    "DocumentWindows",
    "IndexedCorpus",
    "PackedWindows",
    "Prefetcher",
    "ReadOptions",
    "RowStreams",
    "StreamWindows",
    "Tokenizer",
    "load_tokenizer",
    "merge_corpora",
    "open_corpus",
    "prepare",
    "split_corpus",
    "train_tokenizer",
]
