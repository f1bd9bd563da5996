"""From raw files to an indexed corpus, by name or through a cache. See docs/data.md."""

# ruff: noqa: F401
from data_utils.preparation.cache import cache_folder, cached_alphabet, cached_folder, open_corpus
from data_utils.preparation.inputs import check_inputs, find_inputs
from data_utils.preparation.markers import MarkerCensus
from data_utils.preparation.outputs import check_output, check_outside_cache
from data_utils.preparation.sharded import prepare
