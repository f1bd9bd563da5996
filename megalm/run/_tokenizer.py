"""The tokenizer of a run, and how the trained model expects its text to be tokenized."""

import os
from typing import Any

from data_utils.tokenization import Tokenizer
from megalm.config import Config, language_of
from megalm.convert import Usage
from megalm.corpora import choose_tokenizer
from megalm.errors import UserError
from megalm.inference import as_published
from megalm.run._origin import Origin


def run_tokenizer(config: Config, origin: Origin | None) -> Tokenizer:
    name, stored = config.data.tokenizer, origin.model.tokenizer if origin else None
    if origin is not None and origin.kind == "weights" and config.loading.new_tokenizer:
        return choose_tokenizer(config.data)
    if origin is not None and stored is None and name is None:
        raise UserError(
            f"{origin.model.path} comes with no tokenizer. Set data.tokenizer to the one that it knows."
        )
    if origin is None or stored is None:
        return choose_tokenizer(config.data)
    # The stored one needs no hub, and keeps a char alphabet when the data changes. A file may have been edited.
    saved = origin.config.data if origin.config else None
    same_name = (name, config.data.langs) == (saved.tokenizer, saved.langs) if saved else name == stored.name
    if name is None or (same_name and not os.path.exists(name)):
        return stored
    tokenizer = choose_tokenizer(config.data)
    if tokenizer.fingerprint != stored.fingerprint:
        raise UserError(
            f"data.tokenizer is {name}, but {origin.model.path} was trained with another tokenizer "
            f"({(saved and saved.tokenizer) or stored.name}). Set data.tokenizer to null to use the model's"
            + (", or carry its rows over by loading.new_tokenizer=true." if origin.kind == "weights" else ".")
        )
    return tokenizer


def run_usage(config: Config, origin: Origin | None) -> Usage:
    usage = origin.model.usage if origin else Usage()
    directions = [(pair.from_, pair.to) for pair in config.data.parallel] + [
        (lang, lang) for lang in map(language_of, config.data.mono)
    ]
    # Training puts nothing before a document, so the model will need nothing before a prompt.
    changes: dict[str, Any] = {"prefix": [], "direction": directions[0] if directions else None}
    if config.model.has_encoder:  # It is then used as it was validated.
        changes["generation"] = as_published(config.translate)
    return usage.model_copy(update=changes)
