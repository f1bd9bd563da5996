"""The layers of a transformer, on mpu's parallel linears. An architecture is a set of options on these."""

from megalm.nn._attention import SelfAttention
from megalm.nn._block import Block
from megalm.nn._cache import Cache, LayerCache
from megalm.nn._embedding import Embedding
from megalm.nn._feed_forward import FeedForward
from megalm.nn._norms import make_norm
from megalm.nn._view import View, document_mask, history_mask

__all__ = [
    "Block",
    "Cache",
    "Embedding",
    "FeedForward",
    "LayerCache",
    "SelfAttention",
    "View",
    "document_mask",
    "history_mask",
    "make_norm",
]
