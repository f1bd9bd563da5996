"""Indexing monolingual and parallel files, once, into the cache."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.errors import DataError, text_needed
from data_utils.indexed import is_corpus
from data_utils.preparation import cached_folder
from data_utils.readers.files import Inputs, as_list, file_format, find_files, name_below
from data_utils.readers.lines import aligned_groups, read_lines, read_pairs
from data_utils.readers.options import MAX_RECORD_CHARS, ReadOptions
from data_utils.readers.reader import file_text_records
from data_utils.remote import AnyPath, as_path
from data_utils.seq2seq.lines import Block, Lines, write_lines
from data_utils.seq2seq.pairing import pair_files, split_name
from data_utils.seq2seq.sentences import count_words, first_words, sentence_splitter, windows
from data_utils.tokenization import Tokenizer

_RULES_VERSION = 2  # Raise it when the same files and settings start to give another index.
_BLOCK_CHARS = 2**20
_CHARS_PER_TOKEN = 64  # More than any tokenizer reaches, so text beyond this limit need not be encoded.
_WINDOW_MARGIN = 1.25  # Some windows of a document take more subwords than its first.

_Example = Sequence[str]  # A text for each side.
_Document = Iterable[_Example]  # The examples that one line or record makes.


@dataclass(frozen=True)
class LineOptions:
    """How lines become examples.

    max_tokens: the subwords that a side may have, before tags.
    max_words, max_source_words, max_target_words: the words of a monolingual example, and of the parallel sides.
    documents: split monolingual examples into sentences, at `sentence_delimiter` or else by their marks.
    windows: cut a monolingual example that is too long into several, at `window_delimiter`.
    """

    max_tokens: int = 1022
    max_words: int | None = None
    max_source_words: int | None = None
    max_target_words: int | None = None
    documents: bool = False
    sentence_delimiter: str | None = None
    windows: bool = False
    window_delimiter: str = " "

    def word_limits(self, sides: int) -> tuple[int | None, ...]:
        return (self.max_words,) if sides == 1 else (self.max_source_words, self.max_target_words)

    def clipped(self, text: str, words: int | None) -> str:
        return first_words(text, words)[: self.max_tokens * _CHARS_PER_TOKEN]


def open_mono(
    inputs: Inputs,
    lang: str,
    tokenizer: Tokenizer,
    options: LineOptions = LineOptions(),
    reading: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    cache_dir: str | Path | None = None,
) -> Lines:
    """Open a monolingual corpus. Each line, paragraph or record is one example, as `reading` says."""
    _refuse_prepared(inputs)
    paths = find_files(inputs)

    def fits(text: str) -> bool:
        # Tokenizing a huge document whole would take gigabytes, and its start already shows that it is too long.
        start = text[: max(_BLOCK_CHARS, options.max_tokens * _CHARS_PER_TOKEN)]
        few_words = options.max_words is None or count_words(start) <= options.max_words
        return few_words and len(tokenizer.encode(start)) <= options.max_tokens

    def split_to_fit(text: str, delimiter: str) -> Iterator[str]:
        if delimiter.isspace():
            return windows(text.split(delimiter), delimiter, fits)
        return windows(re.split(f"(?<={re.escape(delimiter)})", text), "", fits)

    def files() -> Iterator[Iterable[_Document]]:
        sample = (text for path in paths for text in _mono_texts(path, reading))
        split = sentence_splitter(options.sentence_delimiter, sample) if options.documents else None
        delimiter = "\n" if split else options.window_delimiter

        def examples(text: str) -> _Document:
            whole = "\n".join(split(text)) if split else text
            too_long = options.windows and not fits(whole)
            return ([part.strip()] for part in (split_to_fit(whole, delimiter) if too_long else [whole]))

        return (map(examples, _mono_texts(path, reading)) for path in paths)

    folder, facts = _index([inputs], files, tokenizer, options, reading.key(), cache_dir)
    names = _names_within(inputs)
    split_names = [split_name([names[path]], [lang]) for path in paths]
    counted = list(zip(split_names, facts["documents"], strict=True))
    return Lines(str(as_list(inputs)[0]), [lang], folder, facts, counted)


def _mono_texts(path: AnyPath, reading: ReadOptions) -> Iterator[str]:
    if file_format(path, reading) != "text" or reading.document == "paragraph":
        return _whole_records(path, reading)
    if reading.skip_bad_records or reading.format:
        return _whole_records(path, replace(reading, document="line"))
    return read_lines([path], reading.encoding)


def _whole_records(path: AnyPath, reading: ReadOptions) -> Iterator[str]:
    """Yield each document's text. One that is too long to hold in memory is refused before it is read in full."""
    pieces: list[str] = []
    size, number = 0, 1
    for record in file_text_records(path, reading):
        pieces.append(record.text)
        size += len(record.text)
        if size > MAX_RECORD_CHARS:
            unit = reading.document if file_format(path, reading) == "text" else "record"
            fix = "Part it with blank lines, or read the file by lines" if unit == "paragraph" else "Split it"
            raise DataError(
                f"{path}: {unit} {number} is longer than {MAX_RECORD_CHARS:,} characters, the limit for one "
                f"example of an encoder-decoder. {fix}."
            )
        if not record.continues:
            yield "".join(pieces).strip()
            pieces, size, number = [], 0, number + 1


def open_parallel(
    source: Inputs,
    target: Inputs,
    langs: Sequence[str],
    tokenizer: Tokenizer,
    options: LineOptions = LineOptions(),
    encoding: str | None = None,
    *,
    cache_dir: str | Path | None = None,
) -> Lines:
    """Open a parallel corpus, with its files matched by `pair_files`. A pair with a blank side is skipped."""
    _refuse_prepared([*as_list(source), *as_list(target)])
    sources, targets = pair_files(source, target)
    groups = aligned_groups(sources, targets)

    def files() -> Iterator[Iterable[_Document]]:
        for group in groups:
            yield ([pair] for pair in read_pairs(*group, encoding))

    folder, facts = _index([sources, targets], files, tokenizer, options, encoding, cache_dir)
    source_names, target_names = _names_within(source), _names_within(target)
    split_names = [split_name([source_names[src[0]], target_names[tgt[0]]], langs) for src, tgt in groups]
    counted = list(zip(split_names, facts["documents"], strict=True))
    return Lines(str(as_list(source)[0]), langs, folder, facts, counted)


def _refuse_prepared(inputs: Inputs) -> None:
    for name in as_list(inputs):
        if is_corpus(name):
            raise text_needed(name)


def _names_within(inputs: Inputs) -> dict[AnyPath, str]:
    """The path of each file below the folder that was named, or below the fixed start of its pattern."""
    names = {}
    for name in as_list(inputs):
        given = as_path(name)
        for path in find_files([name]):
            names[path] = name_below(path, given)
    return names


def _index(
    sides: Sequence[Inputs],
    files: Callable[[], Iterable[Iterable[_Document]]],
    tokenizer: Tokenizer,
    options: LineOptions,
    reading: Any,
    cache_dir: str | Path | None,
) -> tuple[Path, dict[str, Any]]:
    """Return the corpus's cache folder and metadata. `files` yields each file's documents, on a cache miss only."""

    def build(folder: Path) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        documents_of_file: list[int] = []

        def numbered() -> Iterator[tuple[int, _Example]]:
            document = 0
            for file in files():
                first = document
                for examples in file:
                    for example in examples:
                        yield document, example
                    document += 1
                documents_of_file.append(document - first)

        blocks = (
            Block(examples, _measure(examples, tokenizer, options, counts), documents)
            for documents, examples in _blocks(numbered(), counts)
        )
        return write_lines(folder, blocks) | counts | {"documents": documents_of_file}

    key = [_RULES_VERSION, tokenizer.fingerprint, asdict(options), reading]
    return cached_folder(sides, key, build, cache_dir=cache_dir)


def _blocks(
    numbered: Iterable[tuple[int, _Example]], counts: Counter[str]
) -> Iterator[tuple[list[int], list[_Example]]]:
    """The examples that are not blank, a megabyte or so at a time, with the document of each."""
    documents, block, size = [], [], 0
    for document, example in numbered:
        if not all(example):
            counts["blank"] += 1
            continue
        documents.append(document)
        block.append(example)
        if (size := size + sum(map(len, example))) >= _BLOCK_CHARS:
            yield documents, block
            documents, block, size = [], [], 0
    if block:
        yield documents, block


def _measure(
    block: Sequence[_Example], tokenizer: Tokenizer, options: LineOptions, counts: Counter[str]
) -> np.ndarray:
    """Return the lengths [examples, sides] after truncation, and count the examples that are truncated."""
    lengths, overlong = [], np.zeros(len(block), bool)
    documents = options.documents and len(block[0]) == 1
    for texts, words in zip(zip(*block, strict=True), options.word_limits(len(block[0])), strict=True):
        kept = [options.clipped(text.replace("\n", " ") if documents else text, words) for text in texts]
        sizes = np.array([len(ids) for ids in tokenizer.encode_batch(kept)])
        too_long = np.array([len(part) < len(text) for part, text in zip(kept, texts, strict=True)])
        overlong |= too_long | (sizes > options.max_tokens)
        if documents:  # A sentence may take one more subword in another place.
            sizes = np.where(too_long, np.ceil(sizes * _WINDOW_MARGIN), sizes) + 2
        lengths.append(np.minimum(sizes, options.max_tokens))
    counts["overlong"] += int(overlong.sum())
    return np.stack(lengths, 1)
