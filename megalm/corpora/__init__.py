"""Opening the tokenizer and the datasets that the config's data section describes."""

from data_utils.chat import ChatEncoder
from data_utils.tokenization import Tokenizer
from megalm.config import Config
from megalm.corpora.inputs import (
    check_files,
    check_formats,
    choose_tokenizer,
    has_conversations,
    numbered_names,
    storage_session,
    unique_name,
)
from megalm.corpora.lines import LineCorpora, LinePosition, open_lines
from megalm.corpora.position import DataPosition
from megalm.corpora.windows import WindowCorpora, open_windows

Corpora = WindowCorpora | LineCorpora


def open_corpora(
    config: Config, tokenizer: Tokenizer, *, progress: bool = False, chat: ChatEncoder | None = None
) -> Corpora:
    """Open the training, validation and test data, tokenizing or indexing whatever is not cached yet.

    `chat` renders the sources that hold conversations.
    """
    with storage_session(config.data):
        if config.model.has_encoder:
            return open_lines(config, tokenizer)
        return open_windows(config, tokenizer, progress=progress, chat=chat)
