"""Megatron's indexed corpus, PREFIX.bin and PREFIX.idx. docs/data.md describes the files."""

from data_utils.indexed.corpus import IndexedCorpus, describe_corpus, recorded_files, summarize_corpus
from data_utils.indexed.mapping import map_array
from data_utils.indexed.pair import TokenizerFacts, check_ids, corpus_files, corpus_prefix, is_corpus
from data_utils.indexed.publishing import check_not_an_output, check_replaceable, output_paths
from data_utils.indexed.writer import CorpusWriter, checked_dtype, merge_corpora, token_dtype

__all__ = [
    "CorpusWriter",
    "IndexedCorpus",
    "TokenizerFacts",
    "check_ids",
    "check_not_an_output",
    "check_replaceable",
    "checked_dtype",
    "corpus_files",
    "corpus_prefix",
    "describe_corpus",
    "is_corpus",
    "map_array",
    "merge_corpora",
    "output_paths",
    "recorded_files",
    "summarize_corpus",
    "token_dtype",
]
