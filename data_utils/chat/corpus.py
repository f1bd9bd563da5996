"""Conversations, tokenized once into the cache: an indexed corpus, and a flag for each token that is trained."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.chat.encoding import ChatEncoder
from data_utils.errors import DataError
from data_utils.indexed import CorpusWriter, IndexedCorpus, map_array
from data_utils.preparation import cached_folder, find_inputs
from data_utils.preparation.batches import Work
from data_utils.preparation.inputs import Input, digest, file_names_of, label
from data_utils.preparation.outputs import discard_corpus
from data_utils.preparation.progress import progress_bar
from data_utils.preparation.workers import encode_in_order, worker_count
from data_utils.readers import Conversation, Inputs, ReadOptions, holds_conversations, open_source
from data_utils.readers.conversations import read_conversations, refuse_conversation
from data_utils.readers.source import Source

# Raise this when the same files and template start to give other tokens, so that caches are rebuilt.
_RULES_VERSION = 1
# Some templates print today's date. A run must have the same tokens on whichever day it starts or resumes.
_TRAINING_DATE = "2025-01-01"
_BATCH_CONVERSATIONS = 128
_WORTH_WORKERS_BYTES = 2**21
_PREFIX, _TRAINED = "corpus", "trained.bin"


class ConversationCorpus:
    """A corpus in which each document is a conversation.

    Attributes:
        trained: for each of `tokens`, 1 if it has a loss and otherwise 0.
        unanswered: how many conversations were skipped because they have no assistant turn to train on.
        bad_records: how many malformed records were skipped.
    """

    prompt_lengths = None

    def __init__(self, corpus: IndexedCorpus, trained: np.ndarray, facts: dict[str, Any]) -> None:
        self.name, self.files = corpus.name, corpus.files
        self.tokens, self.document_starts = corpus.tokens, corpus.document_starts
        self.trained = trained
        self.fingerprint = digest(corpus.fingerprint, facts["trained"])
        self.unanswered: int = facts["unanswered"]
        self.bad_records: int = facts["bad_records"]

    def __len__(self) -> int:
        return len(self.document_starts) - 1

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a conversation's tokens, and whether each is trained."""
        start, stop = self.document_starts[number : number + 2]
        return self.tokens[start:stop], self.trained[start:stop].astype(bool)


def source_holds_conversations(inputs: Inputs, options: ReadOptions) -> bool:
    """Whether the inputs are conversations. The first file decides for all."""
    first = next((item for item in find_inputs(inputs) if item.size), None)
    return first is not None and not first.prepared and holds_conversations(first.path, options)


def open_conversations(
    inputs: Inputs,
    encoder: ChatEncoder,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    cache_dir: str | Path | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> ConversationCorpus:
    """Open files of conversations as one corpus, rendering and tokenizing them into the cache on first use."""
    encoder.check_trainable()
    encoder = ChatEncoder(replace(encoder.template, today=_TRAINING_DATE), encoder.tokenizer)
    found, name = find_inputs(inputs), label(inputs)
    size = sum(item.size for item in found)

    def build(folder: Path) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        processes = worker_count(workers) if size >= _WORTH_WORKERS_BYTES else 0
        with (
            progress_bar(f"Tokenizing {name}", size, shown=progress) as report,
            closing(encode_in_order(_read(found, options, counts, report), encoder, processes)) as results,
        ):
            return _write(results, folder, encoder, counts, name)

    key = ["conversations", _RULES_VERSION, asdict(options), *encoder.key()]
    folder, facts = cached_folder([inputs], key, build, cache_dir=cache_dir)
    corpus = IndexedCorpus(folder / _PREFIX, name=name)
    corpus.rename_files(file_names_of(found))
    return ConversationCorpus(corpus, map_array(folder / _TRAINED, np.uint8), facts)


@dataclass(frozen=True)
class _Batch(Work):
    numbered: list[tuple[int, Conversation]]

    def run(self, encoder: ChatEncoder) -> list[tuple[int, Any]]:
        """Return each record's number, with its tokens and flags or with the reason why it has none."""
        results: list[tuple[int, Any]] = []
        for number, conversation in self.numbered:
            try:
                results.append((number, encoder.encode(conversation)))
            except DataError as error:
                results.append((number, str(error)))
        return results


def _read(
    inputs: Sequence[Input], options: ReadOptions, counts: Counter[str], report: Callable[[int], None]
) -> Iterator[Source | _Batch | None]:
    """For each file, yield its source, then its batches, and then None."""
    done = 0
    for item in inputs:
        with open_source(item.path, options, counts) as source:
            yield source
            numbered = []
            for number, conversation in read_conversations(source) if item.size else ():
                if any(message["role"] == "assistant" for message in conversation.messages):
                    numbered.append((number, conversation))
                else:
                    counts["unanswered"] += 1
                if len(numbered) == _BATCH_CONVERSATIONS:
                    yield _Batch(numbered)
                    numbered = []
                    report(done + source.raw.tell())
            yield _Batch(numbered)
        done += item.size
        report(done)
        yield None


def _write(
    results: Iterator[Any], folder: Path, encoder: ChatEncoder, counts: Counter[str], name: str
) -> dict[str, Any]:
    checksum = hashlib.sha256()
    discard_corpus(folder / _PREFIX)
    with (
        CorpusWriter(folder / _PREFIX, encoder.tokenizer, save_tokenizer=False) as writer,
        open(folder / _TRAINED, "wb") as flags,
    ):
        for source in results:
            for number, encoded in (pair for batch in iter(results.__next__, None) for pair in batch):
                if isinstance(encoded, str):
                    refuse_conversation(source, number, encoded)
                    continue
                tokens, trained = encoded
                trained[:1] = False  # Nothing comes before the first token to predict it from.
                if not trained.any():
                    counts["unanswered"] += 1
                    continue
                writer.add_document(tokens)
                flags.write(trained.tobytes())
                checksum.update(trained.tobytes())
            writer.end_file(source.path.name)
        if not writer.num_tokens:
            raise DataError(
                f"{name} has no assistant turn to train on. Check that the answers have the role 'assistant'."
            )
    return {"trained": checksum.hexdigest(), **{key: counts[key] for key in ("unanswered", "bad_records")}}
