"""Models at rest: opening any kind, and writing one for megalm or for transformers. See docs/models.md."""

from megalm.convert._directions import decoder_prompt
from megalm.convert._export import export_model, transformers_can_express
from megalm.convert._folder import transformers_name
from megalm.convert._hub import fetch_for_all_ranks, hub_model, transformers_folder
from megalm.convert._megatron import TRACKER, find_iteration, saved_iteration
from megalm.convert._open import open_model
from megalm.convert._pickles import load_tensors
from megalm.convert._published import Usage
from megalm.convert._stored import CheckpointModel, StoredModel
from megalm.convert._summary import summarize_model
from megalm.convert._transplant import Transplant

__all__ = [
    "TRACKER",
    "CheckpointModel",
    "StoredModel",
    "Transplant",
    "Usage",
    "decoder_prompt",
    "export_model",
    "fetch_for_all_ranks",
    "find_iteration",
    "hub_model",
    "load_tensors",
    "open_model",
    "saved_iteration",
    "summarize_model",
    "transformers_can_express",
    "transformers_folder",
    "transformers_name",
]
