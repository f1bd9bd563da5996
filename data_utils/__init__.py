"""From text files to training batches. See docs/data.md, docs/tokenizers.md and docs/sampling.md."""

from data_utils.errors import DataError
from data_utils.indexed import (
    CorpusWriter,
    IndexedCorpus,
    describe_corpus,
    is_corpus,
    merge_corpora,
    token_dtype,
)
from data_utils.prefetch import Prefetcher
from data_utils.preparation import cached_alphabet, check_inputs, open_corpus, prepare
from data_utils.readers import ReadOptions, find_files, read_text_file, read_texts
from data_utils.sampling import (
    IGNORE_INDEX,
    Blend,
    Corpus,
    CorpusPart,
    DocumentWindows,
    PackedWindows,
    RowStreams,
    StreamWindows,
    split_corpus,
)
from data_utils.tokenization import (
    LanguageReport,
    Tokenizer,
    describe_tokenizer,
    files_by_language,
    is_tokenizer,
    load_tokenizer,
    train_tokenizer,
)

__all__ = [
    "IGNORE_INDEX",
    "Blend",
    "Corpus",
    "CorpusPart",
    "CorpusWriter",
    "DataError",
    "DocumentWindows",
    "IndexedCorpus",
    "LanguageReport",
    "PackedWindows",
    "Prefetcher",
    "ReadOptions",
    "RowStreams",
    "StreamWindows",
    "Tokenizer",
    "cached_alphabet",
    "check_inputs",
    "describe_corpus",
    "describe_tokenizer",
    "files_by_language",
    "find_files",
    "is_corpus",
    "is_tokenizer",
    "load_tokenizer",
    "merge_corpora",
    "open_corpus",
    "prepare",
    "read_text_file",
    "read_texts",
    "split_corpus",
    "token_dtype",
    "train_tokenizer",
]
