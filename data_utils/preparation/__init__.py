"""From raw files to an indexed corpus, by name or through a cache. See docs/data.md."""

# ruff: noqa: F401
from data_utils.cache_folder import cache_folder
from data_utils.preparation.cache import cached_alphabet, cached_folder, open_corpus
from data_utils.preparation.inputs import check_inputs, find_inputs, raw_files
from data_utils.preparation.markers import MarkerCensus
from data_utils.preparation.outputs import check_output, check_outside_cache
from data_utils.preparation.sharded import prepare
from data_utils.preparation.token_files import TokenFiles, open_token_files
