"""The files that a config names, how they are read, and their tokenizer."""

import logging
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, fields, replace
from itertools import count
from pathlib import Path

from data_utils.chat import source_holds_conversations
from data_utils.indexed import IndexedCorpus, is_corpus
from data_utils.preparation import (
    TokenFiles,
    cache_folder,
    cached_alphabet,
    cached_folder,
    check_inputs,
    find_inputs,
    open_token_files,
    raw_files,
)
from data_utils.preparation.inputs import label
from data_utils.readers import ReadOptions, check_options_apply, find_files, read_texts, refuse_unnamed_json
from data_utils.remote import remote_session
from data_utils.storage import is_url
from data_utils.tokenization import Tokenizer, load_tokenizer, train_tokenizer
from megalm.config import Config, DataConfig, SourceConfig
from megalm.corpora.overlaps import check_overlaps
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)


def storage_session(data: DataConfig) -> AbstractContextManager[None]:
    """Within the block, URLs are read with the config's cache and timeout, and each is looked up once."""
    return remote_session(data.cache_dir, data.range_cache_gib, data.storage_timeout)


def check_files(data: DataConfig, run_dir: str) -> None:
    """Refuse missing, empty or overlapping inputs, and options that apply to none of them. This is quick."""
    if not any(is_url(path) for paths in data.text_paths() for path in paths):
        for key in data.changed("range_cache_gib", "storage_timeout"):
            _log.warning("data.%s has no effect, since no data is at a URL.", key)
    with storage_session(data):
        for paths in data.text_paths():
            check_inputs(paths, read_options(data))
        raw = [file for paths in data.text_paths() for file in raw_files(paths)]
        check_options_apply(raw, read_options(data))
        if not raw and not data.append_eod:
            raise UserError("data.append_eod is for raw files, and all the data is prepared. Remove it.")
        check_overlaps(data, run_dir)


def check_formats(data: DataConfig, saved: DataConfig | None) -> None:
    """Refuse JSON that would be read as plain text, unless the `saved` run has already read it that way."""
    known = saved.text_paths() if saved and saved.format is None else []
    parallel = [side for pair in data.parallel + data.valid_parallel for side in (pair.source, pair.target)]
    for paths in data.text_paths():
        raw = [path for path in paths if not _is_prepared(path)]
        if raw and paths not in known + parallel:
            refuse_unnamed_json(find_files(raw), read_options(data))


def _is_prepared(path: str) -> bool:
    return is_corpus(path) or path.endswith((".bin", ".idx"))


def choose_tokenizer(data: DataConfig) -> Tokenizer:
    """Load `data.tokenizer`. The default is that of the first prepared training corpus, or else "byte"."""
    name: str | Path | None = _trained_tokenizer(data) if data.train_tokenizer else data.tokenizer
    if name is None:
        with storage_session(data):
            prepared = [path for source in data.train for path in source.path if is_corpus(path)]
            name = IndexedCorpus(prepared[0]).tokenizer_path if prepared else "byte"
        if name is None:
            raise UserError(f"{prepared[0]} does not say which tokenizer made it. Set data.tokenizer.")

    def alphabet() -> str:
        paths = [path for corpus in data.text_paths() for path in corpus]
        return cached_alphabet(list(dict.fromkeys(paths)), read_options(data), cache_dir=data.cache_dir)

    langs = data.languages() if name in ("byte", "char") else data.langs
    with storage_session(data):
        return load_tokenizer(name, alphabet=alphabet, langs=langs)


def _trained_tokenizer(data: DataConfig) -> Path:
    """Train the tokenizer of `data.train_tokenizer` once, and return its folder in the cache."""
    trained_on = {path: source_options(source, data) for source in data.train for path in source.path}
    by_path = {
        path: trained_on[path] if path in trained_on and not source.text_key else source_options(source, data)
        for source in data.tokenizer_text or data.train
        for path in source.path
    }
    paths, size = list(by_path), data.train_tokenizer or 0

    def build(folder: Path) -> None:
        _log.info("Training a tokenizer of %s tokens.", f"{size:,}")
        texts = (text for path in paths for text in read_texts([path], by_path[path]))
        train_tokenizer({"text": texts}, size, chat_tokens=True)[0].save(folder / f"bpe-{size}")

    key = ["tokenizer", size, [asdict(by_path[path]) for path in paths]]
    with storage_session(data):
        return (
            cached_folder([[path] for path in paths], key, build, cache_dir=data.cache_dir)[0] / f"bpe-{size}"
        )


def token_files(config: Config, source: SourceConfig, tokenizer: Tokenizer) -> TokenFiles | None:
    """Open a source of raw token files in place. Return None if it is anything else, or needs tokens inserted."""
    data = config.data
    if data.prepend_bos:
        return None
    corpus = open_token_files(find_inputs(source.path), tokenizer, read_options(data), label(source.path))
    is_split_by_documents = data.split and data.split_by != "tokens" and source in data.train
    masks_documents = data.reset_positions or data.reset_attention or data.mask_eod_loss
    if corpus is not None and (is_split_by_documents or masks_documents or config.samples != "packed"):
        corpus.find_documents(tokenizer.eod_id, cache_folder(data.cache_dir))
    return corpus


def read_options(data: DataConfig) -> ReadOptions:
    shared = [field.name for field in fields(ReadOptions) if field.name in DataConfig.model_fields]
    return ReadOptions(**{name: getattr(data, name) for name in shared})


def source_options(source: SourceConfig, data: DataConfig) -> ReadOptions:
    return replace(read_options(data), text_key=source.text_key or data.text_key)


def has_conversations(source: SourceConfig, data: DataConfig) -> bool:
    with storage_session(data):
        return source_holds_conversations(source.path, source_options(source, data))


def numbered_names(name: str) -> Iterator[str]:
    """Yield name, name-2, name-3 and so on."""
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def unique_name(name: str, taken: Container[str]) -> str:
    return next(candidate for candidate in numbered_names(name) if candidate not in taken)
