"""Tokenizers: load any kind by name, train one, save one. See docs/tokenizers.md."""

from data_utils.tokenization._base import Tokenizer
from data_utils.tokenization._files import is_tokenizer
from data_utils.tokenization._load import describe_tokenizer, load_tokenizer
from data_utils.tokenization._sentencepiece import train_sentencepiece
from data_utils.tokenization._train import LanguageReport, files_by_language, train_tokenizer

__all__ = [
    "LanguageReport",
    "Tokenizer",
    "describe_tokenizer",
    "files_by_language",
    "is_tokenizer",
    "load_tokenizer",
    "train_sentencepiece",
    "train_tokenizer",
]
