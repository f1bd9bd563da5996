"""Raw files are prepared once, into a cache that any number of processes may share.

An entry is keyed by the content of its inputs. A small memo file, keyed by their paths, sizes and times, stores
that key. So a restart reads no input, and a file that was moved or touched is hashed but not tokenized again.
"""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from data_utils.cache_folder import cache_folder
from data_utils.errors import DataError, text_needed
from data_utils.indexed import IndexedCorpus, is_corpus
from data_utils.preparation.cutting import Encoder
from data_utils.preparation.encoding import DocumentEncoder
from data_utils.preparation.inputs import (
    Input,
    check_unchanged,
    digest,
    file_names_of,
    find_inputs,
    label,
    let_stamps_settle,
    reading_key,
)
from data_utils.preparation.locks import disk_errors, locked
from data_utils.preparation.outputs import check_outside_cache, discard_corpus
from data_utils.preparation.sharded import Preparation
from data_utils.preparation.workers import worker_count
from data_utils.readers import Inputs, ReadOptions, read_texts
from data_utils.remote import remote_session

_log = logging.getLogger(__name__)

_FIX = "Free some space, or set $MEGALM_CACHE to a folder that can be written."


def open_corpus(
    inputs: Inputs,
    tokenizer: Encoder,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    cache_dir: str | Path | None = None,
    append_eod: bool = True,
    prepend_bos: bool = False,
    special_tokens: str = "auto",
    prompt_encoding: str = "joined",
    workers: int | None = None,
    progress: bool = False,
) -> IndexedCorpus:
    """Open the inputs as one `IndexedCorpus`, tokenizing raw files into the cache on first use.

    A single prepared corpus is opened in place. The options are those of `prepare`. If several processes share
    a cache, one of them tokenizes, and the others wait for as long as it makes progress.
    """
    with remote_session(cache_dir):
        found = find_inputs(inputs)
    if len(found) == 1 and found[0].prepared:
        corpus = IndexedCorpus(found[0].path)
        corpus.check_tokenizer(tokenizer)
        return corpus

    encoder = DocumentEncoder(tokenizer, append_eod, prepend_bos, special_tokens, prompt_encoding)
    work = Preparation(label(inputs), encoder, options, worker_count(workers), progress)
    cache = cache_folder(cache_dir)
    check_outside_cache(inputs, cache)
    with disk_errors(cache, _FIX):
        entry = cache / "corpora" / digest(_content_key(found, cache), work.key(found))
        prefix = entry / "corpus"
        if (cached := _open_entry(prefix, work.name, found)) is not None:
            return cached
        with locked(entry / "lock"):
            if (cached := _open_entry(prefix, work.name, found)) is not None:
                return cached
            discard_corpus(prefix)
            _log.info("Preparing %s once, into %s.", work.name, entry)
            if skipped := work.run(found, prefix)["bad_records"]:
                _log.warning("%s: bad records skipped in all: %d.", work.name, skipped)
            return IndexedCorpus(prefix, name=work.name)


def cached_alphabet(
    inputs: Inputs,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    cache_dir: str | Path | None = None,
) -> str:
    """Return the char tokenizer's alphabet: the distinct characters of the inputs, sorted by code point."""
    found = find_inputs(inputs)
    for item in found:
        if item.prepared:
            stored = IndexedCorpus(item.path).tokenizer_path
            raise DataError(
                f"{item.path} holds token ids, so no alphabet can be taken from it. "
                f"Give {stored or 'the tokenizer that it was prepared with'} as the tokenizer."
            )

    def scan() -> str:
        seen: set[str] = set()
        for text in read_texts([item.path for item in found if item.size], options):
            seen.update(text)
        return "".join(sorted(seen))

    cache = cache_folder(cache_dir)
    check_outside_cache(inputs, cache)
    with disk_errors(cache, _FIX):
        name = digest([item.stamp for item in found], reading_key(found, options))
        return _memoized(cache / "alphabets" / f"{name}.json", found, scan)


def cached_folder(
    groups: Sequence[Inputs], key: Any, build: Callable[[Path], Any], *, cache_dir: str | Path | None = None
) -> tuple[Path, Any]:
    """Call `build` once to fill a cache folder from groups of raw inputs. Return the folder and its JSON result.

    `key` is JSON data that holds whatever else decides the result.
    """
    found, cache = [find_inputs(inputs) for inputs in groups], cache_folder(cache_dir)
    inputs = [item for group in found for item in group]
    if prepared := [item.path for item in inputs if item.prepared]:
        raise text_needed(prepared[0])
    for names in groups:
        check_outside_cache(names, cache)
    with disk_errors(cache, _FIX):
        contents = [(_content_key(group, cache), reading_key(group, ReadOptions())) for group in found]
        entry = cache / "texts" / digest(contents, key)

        def sizes() -> dict[str, int]:
            return {path.name: path.stat().st_size for path in entry.glob("*.bin")}

        def fill() -> str:
            _log.info("Indexing %s once, into %s.", label(groups[0]), entry)
            return json.dumps([build(entry), sizes()])

        memo = entry / "facts.json"
        facts, saved_sizes = json.loads(_memoized(memo, inputs, fill))
        if saved_sizes != sizes():  # Some of its files were deleted or cut off.
            memo.unlink(missing_ok=True)
            facts, _ = json.loads(_memoized(memo, inputs, fill))
        return entry, facts


def _content_key(inputs: Sequence[Input], cache: Path) -> str:
    memo = cache / "contents" / f"{digest([item.stamp for item in inputs])}.json"
    return _memoized(memo, inputs, lambda: digest([item.content_digest() for item in inputs]))


def _memoized(memo: Path, inputs: Sequence[Input], compute: Callable[[], str]) -> str:
    """Return `compute()`. Only one process runs it, and the others read its result from the file `memo`."""
    if (value := _read_memo(memo)) is not None:
        return value
    with locked(memo.with_suffix(".lock")):
        if (value := _read_memo(memo)) is None:
            let_stamps_settle(inputs)
            value = compute()
            check_unchanged(inputs)
            memo.write_text(json.dumps(value), encoding="ascii")
    return value


def _read_memo(memo: Path) -> str | None:
    try:
        # Half a JSON string is not valid, so a partial write is ignored.
        value = json.loads(memo.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, str) else None


def _open_entry(prefix: Path, name: str, inputs: Sequence[Input]) -> IndexedCorpus | None:
    if not is_corpus(prefix):
        return None
    try:
        corpus = IndexedCorpus(prefix, name=name)
        corpus.rename_files(file_names_of(inputs))
    except DataError as error:
        _log.info("A cache entry will be prepared again: %s", error)
        return None
    return corpus if corpus.tokenizer_fingerprint else None  # Without its sidecar it has lost its prompts.
