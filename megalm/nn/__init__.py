"""The layers of a transformer, on mpu's parallel linears. An architecture is a set of options on these."""

from megalm.nn.attention import SelfAttention
from megalm.nn.attention_kernels import CUDNN_ATTENTION, FLASH_BY_DOCUMENT, cudnn_is_fastest
from megalm.nn.block import Block
from megalm.nn.documents import Documents, flash_by_document
from megalm.nn.dropout import Site
from megalm.nn.embedding import VOCAB_MULTIPLE, Embedding, StackInput
from megalm.nn.kv_cache import Cache
from megalm.nn.metadata import Notes, View, causal_mask, history_mask
from megalm.nn.moe import Experts, expert_room
from megalm.nn.norms import final_norm
from megalm.nn.sequence_sharding import Split
from megalm.nn.sublayer import Plugin, Sublayer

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
