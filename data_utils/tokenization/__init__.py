"""Tokenizers: load any kind by name, train one, save one. See docs/tokenizers.md."""

from data_utils.tokenization._base import Tokenizer
from data_utils.tokenization._load import load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
