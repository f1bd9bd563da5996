"""The layers of a transformer, on mpu's parallel linears. An architecture is a set of options on these."""

from megalm.nn._attention import SelfAttention
from megalm.nn._attention_kernels import CUDNN_ATTENTION, FLASH_BY_DOCUMENT, cudnn_is_fastest
from megalm.nn._block import Block
from megalm.nn._cache import Cache
from megalm.nn._documents import Documents, flash_by_document
from megalm.nn._dropout import Site
from megalm.nn._embedding import VOCAB_MULTIPLE, Embedding, StackInput
from megalm.nn._experts import Experts, expert_room
from megalm.nn._norms import final_norm
from megalm.nn._split import Split
from megalm.nn._sublayer import Plugin, Sublayer
from megalm.nn._view import Notes, View, causal_mask, history_mask

__all__ = [
    "CUDNN_ATTENTION",
    "FLASH_BY_DOCUMENT",
    "VOCAB_MULTIPLE",
    "Block",
    "Cache",
    "Documents",
    "Embedding",
    "Experts",
    "Notes",
    "Plugin",
    "SelfAttention",
    "Site",
    "Split",
    "StackInput",
    "Sublayer",
    "View",
    "causal_mask",
    "cudnn_is_fastest",
    "expert_room",
    "final_norm",
    "flash_by_document",
    "history_mask",
]
