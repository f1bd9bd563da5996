"""From raw files to an indexed corpus, by name or through a cache. See docs/data.md."""

from data_utils.preparation.cache import cache_folder, cached_alphabet, cached_folder, open_corpus
from data_utils.preparation.inputs import check_inputs, find_inputs
from data_utils.preparation.markers import MarkerCensus
from data_utils.preparation.outputs import check_output, check_outside_cache
from data_utils.preparation.sharded import prepare

__all__ = [
    "MarkerCensus",
    "cache_folder",
    "cached_alphabet",
    "cached_folder",
    "check_inputs",
    "check_output",
    "check_outside_cache",
    "find_inputs",
    "open_corpus",
    "prepare",
]
