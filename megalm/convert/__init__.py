"""Opening stored models of any format, and exporting them for megalm or transformers. See docs/models.md."""

from megalm.convert.choice import describe_export, nearest_family
from megalm.convert.directions import SEARCH_KEYS, decoder_prompt
from megalm.convert.export import export_model
from megalm.convert.hub import fetch_for_all_ranks, hub_model, transformers_folder
from megalm.convert.megatron import TRACKER, find_iteration, saved_iteration
from megalm.convert.opening import open_model
from megalm.convert.pickles import load_tensors
from megalm.convert.published import Usage
from megalm.convert.stored import CheckpointModel, StoredModel, summarize_model
from megalm.convert.transplant import Transplant
