"""The tokenizer of a run, and how the trained model expects its text to be tokenized."""

import os
from typing import Any

import numpy as np

from data_utils.indexed import IndexedCorpus
from data_utils.preparation import find_inputs
from data_utils.readers import ReadOptions, file_format
from data_utils.remote import AnyPath
from data_utils.tokenization import Tokenizer
from megalm.config import Config, language_of
from megalm.convert import Usage
from megalm.corpora import choose_tokenizer
from megalm.inference import as_published
from megalm.runtime.errors import UserError
from megalm.training.run.origin import Origin
from megalm.training.run.vocabulary import check_corpus_vocabulary, check_npy_vocabulary

_SAMPLED_DOCUMENTS = 64


def run_tokenizer(config: Config, origin: Origin | None) -> Tokenizer:
    name, stored = config.data.tokenizer, origin.model.tokenizer if origin else None
    if origin is not None and origin.kind == "weights" and config.loading.new_tokenizer:
        return choose_tokenizer(config.data)
    size, saved = config.data.train_tokenizer, origin.config.data if origin and origin.config else None
    if size and origin is not None and origin.kind != "planned" and size != (saved and saved.train_tokenizer):
        raise UserError(
            f"{origin.model.path} knows only its own tokenizer, so remove data.train_tokenizer. To carry its rows "
            "over to a new one, start a run with model.init_from and loading.new_tokenizer=true."
        )
    if origin is not None and stored is None and name is None:
        raise UserError(
            f"{origin.model.path} comes with no tokenizer. Set data.tokenizer to the one that it knows."
        )
    if origin is not None and stored is None and name != "char" and not config.loading.changed():
        origin.model.adopt_tokenizer(name)  # It refuses a vocabulary of another size than the model's.
    if origin is None or stored is None:
        return choose_tokenizer(config.data)
    # The stored one needs no hub, and keeps a char alphabet when the data changes. A file may have been edited.
    same_name = (name, config.data.langs) == (saved.tokenizer, saved.langs) if saved else name == stored.name
    if name is None or (same_name and not os.path.exists(name)):
        return stored
    tokenizer = choose_tokenizer(config.data)
    if same_name and _was_read_as_unigram(stored, tokenizer):
        return stored
    if tokenizer.fingerprint != stored.fingerprint:
        raise UserError(
            f"data.tokenizer is {name}, but {origin.model.path} was trained with another tokenizer "
            f"({(saved and saved.tokenizer) or stored.name}). Set data.tokenizer to null to use the model's"
            + (", or carry its rows over by loading.new_tokenizer=true." if origin.kind == "weights" else ".")
        )
    # The fingerprint does not cover the start token, and the model's own files know best.
    return tokenizer if tokenizer.published_prefix == stored.published_prefix else stored


def _was_read_as_unigram(stored: Tokenizer, tokenizer: Tokenizer) -> bool:
    """Whether `stored` has the same SentencePiece pieces, as megalm 0.1 read them from an mBART folder."""

    def pieces(own: Tokenizer) -> dict[str, int]:
        special = {*stored.special_tokens, *tokenizer.special_tokens}
        return {token: number for token, number in own.vocab.items() if token not in special}

    return stored.model == "Unigram" != tokenizer.model and pieces(stored) == pieces(tokenizer)


def settle_tokenization(config: Config, origin: Origin | None, tokenizer: Tokenizer) -> Config:
    """Fill in `data.prepend_bos`, and refuse data whose ids are not those that the model knows."""
    data = config.data
    if config.model.has_encoder:
        if data.prepend_bos or data.special_tokens == "markers":
            key = "prepend_bos" if data.prepend_bos else "special_tokens=markers"
            raise UserError(
                f"data.{key} is for decoders. An encoder-decoder's model.token_layout places its tokens."
            )
        return config
    sources = [source.path for source in (*data.train, *data.valid, *data.test)]
    inputs = [item for paths in sources for item in find_inputs(paths)]
    if data.special_tokens == "markers" and all(item.prepared for item in inputs):
        raise UserError(
            "data.special_tokens is for raw files, and all the data is prepared. Remove it, and give "
            "`megalm prepare` the flag --special-tokens markers."
        )
    if origin is not None and config.model.init_from:
        known = origin.config.data.text_paths() if origin.config else []
        for paths in sources:
            if paths not in known:
                _check_vocabulary(
                    paths, ReadOptions(format=data.format, token_dtype=data.token_dtype), tokenizer
                )
    corpora = [item.path for item in inputs if item.prepared]
    return config.replace("data", prepend_bos=_settle_start_token(config, origin, tokenizer, corpora))


def _check_vocabulary(paths: list[str], options: ReadOptions, tokenizer: Tokenizer) -> None:
    """Check the token ids of one source. Its first token file stands for the others."""
    inputs = find_inputs(paths)
    for item in inputs:
        if item.prepared:
            check_corpus_vocabulary(IndexedCorpus(item.path), tokenizer)
    shards = [
        item.path
        for item in inputs
        if not item.prepared and file_format(item.path, options) in ("npy", "tokens")
    ]
    if shards:
        check_npy_vocabulary(shards[0], options, tokenizer)


def _settle_start_token(
    config: Config, origin: Origin | None, tokenizer: Tokenizer, corpora: list[AnyPath]
) -> bool:
    """Raw files get the token if the loaded model or all the prepared `corpora` have it."""
    data, start_ids = config.data, tokenizer.published_prefix
    if data.prepend_bos and not start_ids:
        raise UserError(
            f"The tokenizer {tokenizer.name} puts no start token before a text, so remove data.prepend_bos."
        )
    if data.prepend_bos is False or not start_ids:
        return False
    lacking = [path for path in corpora if not _has_start_token(IndexedCorpus(path), tokenizer)]
    if not (data.prepend_bos or (origin and origin.model.usage.prefix)):
        return bool(corpora) and not lacking
    if lacking:
        reason = "data.prepend_bos asks for" if data.prepend_bos else "the loaded model was trained with"
        raise UserError(
            f"The documents of {lacking[0]} do not begin with {tokenizer.decode(start_ids)}, which {reason}. "
            "Prepare them again with --prepend-bos, or set data.prepend_bos=false to train and export the "
            "model without that token."
        )
    return True


def _has_start_token(corpus: IndexedCorpus, tokenizer: Tokenizer) -> bool:
    """Whether most of its documents begin with the tokenizer's start token."""
    corpus.check_tokenizer(tokenizer)
    start_id = tokenizer.published_prefix[0]
    numbers = np.linspace(0, len(corpus) - 1, min(len(corpus), _SAMPLED_DOCUMENTS)).astype(int)
    return 2 * sum(start_id in corpus[number][:1] for number in numbers) > len(numbers)


def run_usage(config: Config, origin: Origin | None) -> Usage:
    usage = origin.model.usage if origin else Usage()
    if origin is None or (origin.kind == "weights" and config.loading.new_tokenizer):
        usage = usage.with_borrowed_tokenizer(config.data.tokenizer)
    elif origin.model.tokenizer is None:
        usage = usage.with_tokenizer(config.data.tokenizer)
    directions = [(pair.from_, pair.to) for pair in config.data.parallel]
    directions += [(language, language) for language in map(language_of, config.data.mono)]
    # A prompt must begin as the training documents did.
    prefix = run_tokenizer(config, origin).published_prefix if config.data.prepend_bos else []
    changes: dict[str, Any] = {"prefix": prefix, "direction": directions[0] if directions else None}
    if config.model.has_encoder:  # It is then used as it was validated.
        changes["generation"] = as_published(config.translate)
    return usage.model_copy(update=changes)
