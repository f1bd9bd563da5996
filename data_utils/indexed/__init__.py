"""Megatron's indexed corpus, PREFIX.bin and PREFIX.idx. docs/data.md describes the files."""

# ruff: noqa: F401
from data_utils.indexed.corpus import IndexedCorpus, describe_corpus, recorded_files, summarize_corpus
from data_utils.indexed.mapping import map_array
from data_utils.indexed.pair import (
    TokenizerInfo,
    check_ids,
    corpus_files,
    corpus_prefix,
    is_corpus,
    writable_prefix,
)
from data_utils.indexed.writer import CorpusWriter, checked_dtype, merge_corpora
