"""From the config's data section to a tokenizer and examples."""

from data_utils.tokenization import Tokenizer
from megalm.config import Config
from megalm.corpora.inputs import check_files, check_formats, choose_tokenizer, unique_name
from megalm.corpora.lines import LineCorpora, LinePosition, open_lines
from megalm.corpora.windows import DataPosition, WindowCorpora, open_windows

__all__ = [
    "Corpora",
    "DataPosition",
    "LineCorpora",
    "LinePosition",
    "WindowCorpora",
    "check_files",
    "check_formats",
    "choose_tokenizer",
    "open_corpora",
    "unique_name",
]

Corpora = WindowCorpora | LineCorpora


def open_corpora(config: Config, tokenizer: Tokenizer, *, progress: bool = False) -> Corpora:
    """Prepare what is not prepared yet, and refuse what cannot be used."""
    return (
        open_lines(config, tokenizer)
        if config.model.has_encoder
        else open_windows(config, tokenizer, progress=progress)
    )
