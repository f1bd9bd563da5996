"""A decoder's samples."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from data_utils.chat import ChatEncoder, ConversationCorpus, open_conversations
from data_utils.errors import DataError
from data_utils.indexed import IndexedCorpus
from data_utils.preparation import TokenFiles, open_corpus
from data_utils.sampling import ConversationWindows, CorpusPart, split_corpus
from data_utils.sampling.documents import DocumentWindows, StreamWindows
from data_utils.sampling.windows import PackedWindows, Windows
from data_utils.tokenization import Tokenizer
from megalm.config import Config, DataConfig, SourceConfig
from megalm.corpora.inputs import has_conversations, source_options, token_files, unique_name
from megalm.corpora.position import DataPosition
from megalm.corpora.splits import SplitSource, describe_sources, split_conflict
from megalm.runtime.errors import UserError

_SAMPLES: dict[str, type[Windows]] = {
    "packed": PackedWindows,
    "document": DocumentWindows,
    "stream": StreamWindows,
}
_RECOGNISED_TOKENS = 4096  # A document is recognised by its start, so that a huge one need not be read.


@dataclass(frozen=True)
class WindowCorpora:
    """A decoder's datasets, keyed by source name. `weights` are those of `train`, in order."""

    tokenizer: Tokenizer
    train: dict[str, Windows]
    weights: list[float] | None
    valid: dict[str, Windows]
    test: dict[str, Windows]
    splits: dict[str, SplitSource] = field(default_factory=dict)
    last_step: int = 0  # Up to this step, the samples keep their length and their mix.

    def identity(self) -> dict[str, Any]:
        """Describe the training data by its content, not its paths, for a checkpoint."""
        contents = {name: windows.fingerprint for name, windows in self.train.items()}
        sources = describe_sources(contents, self.splits)
        return {"tokenizer": self.tokenizer.fingerprint, "sources": sources, "weights": self.weights}

    def split_conflict(self, saved: Mapping[str, Any]) -> str | None:
        """Return why text may have moved between splits since the `saved` identity, or None if it has not."""
        return split_conflict(self.identity()["sources"], self.splits, saved["sources"])


def open_windows(
    config: Config, tokenizer: Tokenizer, *, progress: bool = False, chat: ChatEncoder | None = None
) -> WindowCorpora:
    """Open a decoder's datasets, tokenizing whatever is not cached yet. Refuse a split too small to use."""
    data = config.data

    def corpus(source: SourceConfig) -> IndexedCorpus | TokenFiles | ConversationCorpus:
        options = source_options(source, data)
        if chat is not None and has_conversations(source, data):
            return open_conversations(source.path, chat, options, cache_dir=data.cache_dir, progress=progress)
        if (in_place := token_files(config, source, tokenizer)) is not None:
            return in_place
        return open_corpus(
            source.path,
            tokenizer,
            options,
            cache_dir=data.cache_dir,
            append_eod=data.append_eod,
            prepend_bos=bool(data.prepend_bos),
            special_tokens=data.special_tokens,
            prompt_encoding=data.prompt_encoding,
            progress=progress,
        )

    def windows(part: Any, training: bool = False) -> Windows:
        kind = ConversationWindows if _are_conversations(part) else _SAMPLES[config.samples]
        options = {key: getattr(data, key) for key in ("reset_positions", "reset_attention", "mask_eod_loss")}
        shuffled = training and (kind is not StreamWindows or data.shuffle_stream)
        length = data.seq_len if training else data.eval_seq_len or data.seq_len
        return kind(part, length, seed=config.run.seed if shuffled else None, **options)

    train: dict[str, Windows] = {}
    held_out: tuple[dict[str, Windows], dict[str, Windows]] = ({}, {})
    splits: dict[str, SplitSource] = {}
    name_of_content: dict[str, str] = {}
    for source in data.train:
        # The split has a seed of its own: another run.seed must not move validation text into training.
        first, *rest = _split(corpus(source), data)
        is_padded = config.samples == "document" or _are_conversations(first)
        if first is None or (first.num_tokens <= data.seq_len and not is_padded):
            raise UserError(
                f"{', '.join(source.path)} leaves {first.num_tokens if first else 0:,} tokens to train on, and "
                f"one sample needs {data.seq_len + 1:,}. Add data, or lower data.seq_len."
            )
        if duplicate := name_of_content.get(first.corpus.fingerprint):
            raise UserError(
                f"{source.path[0]} holds the same text as {duplicate}. List it once, with a weight."
            )
        name = unique_name(_name_of(source), train)
        name_of_content[first.corpus.fingerprint] = name
        train[name] = windows(first, training=True)
        if any(part is not None for part in rest):
            splits[name] = _split_source(first)
        for sets, part in zip(held_out, rest, strict=False):
            if part is not None:
                sets[unique_name(_name_of(source), sets)] = windows(part)
    for sets, sources in zip(held_out, (data.valid, data.test), strict=True):
        for source in sources:
            sets[unique_name(_name_of(source), sets)] = windows(corpus(source))
    weights = [source.weight for source in data.train if source.weight is not None] or None
    corpora = WindowCorpora(tokenizer, train, weights, *held_out, splits)
    if train:
        DataPosition(config, corpora)  # It refuses weights that draw nothing, and too few samples.
    return corpora


def _name_of(source: SourceConfig) -> str:
    return source.name or Path(source.path[0]).name


def _are_conversations(part: Any) -> bool:
    return isinstance(part.corpus if isinstance(part, CorpusPart) else part, ConversationCorpus)


def _split(
    corpus: IndexedCorpus | TokenFiles | ConversationCorpus, data: DataConfig
) -> list[CorpusPart | None]:
    split = partial(split_corpus, corpus, data.split or [1], assignment=data.split_assignment)
    if _are_conversations(corpus):  # A conversation is never cut.
        return split(by="documents")
    if data.split_by == "auto":
        with suppress(DataError):
            return split(by="documents")
    return split(by=data.split_by.replace("auto", "tokens"))


def _split_source(training: CorpusPart) -> SplitSource:
    corpus = training.corpus

    def read(document: int) -> str:
        start, stop = corpus.document_starts[document : document + 2]
        return str(corpus.tokens[start : min(stop, start + _RECOGNISED_TOKENS)].tolist())

    return SplitSource(training.fingerprint, training.rule, corpus.files, training.borrowed, read)
