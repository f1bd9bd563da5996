"""The layers of a transformer, on mpu's parallel linears. An architecture is a set of options on these."""

from megalm.nn._attention import SelfAttention, document_mask
from megalm.nn._block import Block
from megalm.nn._embedding import Embedding
from megalm.nn._feed_forward import FeedForward

__all__ = ["Block", "Embedding", "FeedForward", "SelfAttention", "document_mask"]
