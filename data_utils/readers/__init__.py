"""Streaming readers for the files that corpora come in. docs/data.md describes the formats."""

# ruff: noqa: F401
from data_utils.readers.conversations import Conversation, Message, parse_conversation
from data_utils.readers.examples import read_examples
from data_utils.readers.files import PARTS_SUFFIX, Inputs, as_list, could_match, file_format, find_files
from data_utils.readers.lines import read_lines, read_pairs
from data_utils.readers.options import MAX_NESTING, MAX_RECORD_CHARS, ReadOptions
from data_utils.readers.reader import (
    check_options_apply,
    file_conversations,
    holds_conversations,
    open_source,
    read_documents,
    read_records,
    read_text_file,
    read_texts,
    refuse_unnamed_json,
    starts_like_json,
)
from data_utils.readers.source import Record, TokenRecord
