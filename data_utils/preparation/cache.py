"""Raw files are prepared once, into a cache that any number of processes may share.

An entry is named by the content of its inputs. A small note, named by their paths, sizes and times, leads
to that name. So a restart reads no input, and a file that was moved or touched is read but not tokenized.
"""

import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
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
from data_utils.preparation.locks import disk_faults, locked
from data_utils.preparation.outputs import check_outside_cache, discard_corpus
from data_utils.preparation.sharded import Preparation
from data_utils.preparation.workers import worker_count
from data_utils.readers import Inputs, ReadOptions, read_texts

_log = logging.getLogger(__name__)

_MEND = "Free some space, or set $MEGALM_CACHE to a folder that can be written."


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
    """The inputs as one corpus. A lone prepared corpus is opened in place; all else goes through the cache.

    Of the processes that share a cache, one prepares and the others wait for as long as it makes progress.
    """
    found = find_inputs(inputs)
    if len(found) == 1 and found[0].prepared:
        corpus = IndexedCorpus(found[0].path)
        corpus.check_tokenizer(tokenizer)
        return corpus

    encoder = DocumentEncoder(tokenizer, append_eod, prepend_bos, special_tokens, prompt_encoding)
    work = Preparation(label(inputs), encoder, options, worker_count(workers), progress)
    cache = cache_folder(cache_dir)
    check_outside_cache(inputs, cache)
    with disk_faults(cache, _MEND):
        entry = cache / "corpora" / digest(_content_key(found, cache), work.key(found))
        prefix = entry / "corpus"
        if (cached := _opened(prefix, work.name, found)) is not None:
            return cached
        with locked(entry / "lock"):
            if (cached := _opened(prefix, work.name, found)) is not None:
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
    """Every character of the inputs once, in order of code point: the char tokenizer's alphabet."""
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
    with disk_faults(cache, _MEND):
        name = digest([item.stamp for item in found], reading_key(found, options))
        return _remembered(cache / "alphabets" / f"{name}.json", found, scan)


def cached_folder(
    groups: Sequence[Inputs], key: Any, build: Callable[[Path], Any], *, cache_dir: str | Path | None = None
) -> tuple[Path, Any]:
    """A folder that `build` has filled from the groups of raw inputs, and the JSON data that it returned.

    `key` is JSON data that holds whatever else decides the result.
    """
    found, cache = [find_inputs(inputs) for inputs in groups], cache_folder(cache_dir)
    for item in (item for group in found for item in group if item.prepared):
        raise DataError(f"{item.path} holds token ids, and text is needed here. Give the text itself.")
    for names in groups:
        check_outside_cache(names, cache)
    with disk_faults(cache, _MEND):
        contents = [(_content_key(group, cache), reading_key(group, ReadOptions())) for group in found]
        entry = cache / "texts" / digest(contents, key)

        def sizes() -> dict[str, int]:
            return {path.name: path.stat().st_size for path in entry.glob("*.bin")}

        def fill() -> str:
            _log.info("Indexing %s once, into %s.", label(groups[0]), entry)
            return json.dumps([build(entry), sizes()])

        note, inputs = entry / "facts.json", [item for group in found for item in group]
        facts, saved_sizes = json.loads(_remembered(note, inputs, fill))
        if saved_sizes != sizes():  # Some of its files were deleted or cut off.
            note.unlink(missing_ok=True)
            facts, _ = json.loads(_remembered(note, inputs, fill))
        return entry, facts


def cache_folder(cache_dir: str | Path | None = None) -> Path:
    """Where the cache lies: in `cache_dir`, or else in $MEGALM_CACHE, or else in ~/.cache/megalm."""
    return Path(cache_dir or os.environ.get("MEGALM_CACHE") or "~/.cache/megalm").expanduser()


def _content_key(inputs: Sequence[Input], cache: Path) -> str:
    note = cache / "contents" / f"{digest([item.stamp for item in inputs])}.json"
    return _remembered(note, inputs, lambda: digest([item.content_digest() for item in inputs]))


def _remembered(note: Path, inputs: Sequence[Input], compute: Callable[[], str]) -> str:
    """What `compute` finds in the inputs. One process runs it, and the note serves all others."""
    if (value := _read_note(note)) is not None:
        return value
    with locked(note.with_suffix(".lock")):
        if (value := _read_note(note)) is None:
            let_stamps_settle(inputs)
            value = compute()
            check_unchanged(inputs)
            note.write_text(json.dumps(value), encoding="ascii")
    return value


def _read_note(note: Path) -> str | None:
    try:
        value = json.loads(note.read_bytes())  # Half a JSON string is not valid, so a torn note is no note.
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, str) else None


def _opened(prefix: Path, name: str, inputs: Sequence[Input]) -> IndexedCorpus | None:
    if not is_corpus(prefix):
        return None
    try:
        corpus = IndexedCorpus(prefix, name=name)
        corpus.rename_files(file_names_of(inputs))
    except DataError as error:
        _log.info("A cache entry will be prepared again: %s", error)
        return None
    return corpus if corpus.tokenizer_fingerprint else None  # Without its sidecar it has lost its prompts.
