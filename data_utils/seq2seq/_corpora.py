"""Indexing monolingual and parallel files, once, into the cache."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.preparation import cached_folder
from data_utils.readers import (
    Inputs,
    ReadOptions,
    as_list,
    file_format,
    find_files,
    read_documents,
    read_lines,
    read_pairs,
)
from data_utils.seq2seq._lines import Block, Lines, write_lines
from data_utils.seq2seq._sentences import count_words, first_words, sentence_splitter, windows
from data_utils.tokenization import Tokenizer

_RULES_VERSION = 1  # Raise it when the same files and settings start to give other examples.
_BLOCK_CHARS = 2**20
_CHARS_PER_TOKEN = (
    64  # More than any tokenizer reaches on text, so that what lies beyond need not be encoded.
)
_WINDOW_MARGIN = 1.25  # Some stretches of a document take more subwords than its first.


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
    """An example is a line of plain text, unless `reading` asks for paragraphs, or a record of another format."""

    def texts() -> Iterator[str]:
        for path in find_files(inputs):
            if file_format(path, reading) != "text" or reading.document == "paragraph":
                yield from (record.text.strip() for record in read_documents([path], reading))
            elif reading.skip_bad_records or reading.format:
                by_line = replace(reading, document="line")
                yield from (record.text.strip() for record in read_documents([path], by_line))
            else:
                yield from read_lines([path], reading.encoding)

    def fits(text: str) -> bool:
        few_words = options.max_words is None or count_words(text) <= options.max_words
        return few_words and len(tokenizer.encode(text)) <= options.max_tokens

    def cut_up(text: str, delimiter: str) -> Iterator[str]:
        if delimiter.isspace():
            return windows(text.split(delimiter), delimiter, fits)
        return windows(re.split(f"(?<={re.escape(delimiter)})", text), "", fits)

    def examples() -> Iterator[Sequence[str]]:
        split = sentence_splitter(options.sentence_delimiter, texts()) if options.documents else None
        joint = "\n" if split else options.window_delimiter
        for text in texts():
            whole = "\n".join(split(text)) if split else text
            cut = options.windows and not fits(whole)
            yield from ([part.strip()] for part in (cut_up(whole, joint) if cut else [whole]))

    return _open([inputs], [lang], examples(), tokenizer, options, asdict(reading), cache_dir)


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
    """A pair with a blank side is left out whole."""
    return _open(
        [source, target], langs, read_pairs(source, target, encoding), tokenizer, options, encoding, cache_dir
    )


def _open(
    sides: Sequence[Inputs],
    langs: Sequence[str],
    examples: Iterable[Sequence[str]],
    tokenizer: Tokenizer,
    options: LineOptions,
    reading: Any,
    cache_dir: str | Path | None,
) -> Lines:
    def build(folder: Path) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        blocks = (_measured(block, tokenizer, options, counts) for block in _blocks(examples, counts))
        return write_lines(folder, blocks) | counts

    key = [_RULES_VERSION, tokenizer.fingerprint, asdict(options), reading]
    return Lines(str(as_list(sides[0])[0]), langs, *cached_folder(sides, key, build, cache_dir=cache_dir))


def _blocks(examples: Iterable[Sequence[str]], counts: Counter[str]) -> Iterator[list[Sequence[str]]]:
    block, size = [], 0
    for example in examples:
        if not all(example):
            counts["blank"] += 1
            continue
        block.append(example)
        if (size := size + sum(map(len, example))) >= _BLOCK_CHARS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _measured(
    block: Sequence[Sequence[str]], tokenizer: Tokenizer, options: LineOptions, counts: Counter[str]
) -> Block:
    lengths, overlong = [], np.zeros(len(block), bool)
    documents = options.documents and len(block[0]) == 1
    for texts, words in zip(zip(*block, strict=True), options.word_limits(len(block[0])), strict=True):
        kept = [options.clipped(text.replace("\n", " ") if documents else text, words) for text in texts]
        sizes = np.array([len(ids) for ids in tokenizer.encode_batch(kept)])
        cut = np.array([len(part) < len(text) for part, text in zip(kept, texts, strict=True)])
        overlong |= cut | (sizes > options.max_tokens)
        if documents:  # A sentence may take one more subword in another place.
            sizes = np.where(cut, np.ceil(sizes * _WINDOW_MARGIN), sizes) + 2
        lengths.append(np.minimum(sizes, options.max_tokens))
    counts["overlong"] += int(overlong.sum())
    return block, np.stack(lengths, 1)
