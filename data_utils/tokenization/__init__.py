"""Tokenizers: load any kind by name, train one, save one. See docs/tokenizers.md."""

# ruff: noqa: F401
from data_utils.tokenization.base import Tokenizer
from data_utils.tokenization.byte_counts import ByteCounter
from data_utils.tokenization.files import is_tokenizer
from data_utils.tokenization.joining import encode_continuations
from data_utils.tokenization.load import describe_tokenizer, load_tokenizer
from data_utils.tokenization.saving import check_new_tokenizer_fits
from data_utils.tokenization.sentencepiece import train_sentencepiece
from data_utils.tokenization.special import END_OF_TEXT_NAMES, any_of
from data_utils.tokenization.train import LanguageReport, files_by_language, train_tokenizer
