"""From the config's data section to a tokenizer and samples, and the position that a run has reached in them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from data_utils.errors import DataError
from data_utils.indexed import IndexedCorpus, is_corpus
from data_utils.preparation import cached_alphabet, check_inputs, open_corpus
from data_utils.readers import ReadOptions, check_options_apply, find_files
from data_utils.sampling import (
    Blend,
    CorpusPart,
    DocumentWindows,
    PackedWindows,
    RowStreams,
    StreamWindows,
    Windows,
    split_corpus,
)
from data_utils.tokenization import Tokenizer, load_tokenizer
from megalm.config import Config, DataConfig, SourceConfig
from megalm.errors import UserError

_SAMPLES: dict[str, type[Windows]] = {
    "packed": PackedWindows,
    "document": DocumentWindows,
    "stream": StreamWindows,
}


@dataclass(frozen=True)
class Corpora:
    """A run's samples, by the name of their source. `weights` go with `train`."""

    tokenizer: Tokenizer
    train: dict[str, Windows]
    weights: list[float] | None
    valid: dict[str, Windows]
    test: dict[str, Windows]

    def identity(self) -> dict[str, Any]:
        """What the training data is, wherever its files lie."""
        sources = [{"name": name, "content": windows.fingerprint} for name, windows in self.train.items()]
        return {"tokenizer": self.tokenizer.fingerprint, "sources": sources, "weights": self.weights}


def check_files(data: DataConfig, run_dir: str) -> None:
    """Refuse missing and empty inputs, and settings that none of them has a use for, before any long work."""
    sources = (*data.train, *data.valid, *data.test)
    for source in sources:
        check_inputs(source.path)
    raw = [path for source in sources for path in source.path if not _is_prepared(path)]
    check_options_apply(find_files(raw) if raw else [], _read_options(data), prefix="data.")
    if not raw and not data.append_eod:
        raise UserError("data.append_eod is for raw files, and all the data is prepared. Remove it.")
    for path in raw:
        folder = Path(path).expanduser().resolve()
        if folder.is_dir() and Path(run_dir).expanduser().resolve().is_relative_to(folder):
            raise UserError(f"run.dir lies inside {path}, so its files would be read as data. Move it.")


def _is_prepared(path: str) -> bool:
    return is_corpus(path) or path.endswith((".bin", ".idx"))


def choose_tokenizer(data: DataConfig) -> Tokenizer:
    """The one that the config names, or else the one that a prepared corpus came with, or else bytes."""
    name: str | Path | None = data.tokenizer
    if name is None:
        prepared = [path for source in data.train for path in source.path if is_corpus(path)]
        name = IndexedCorpus(prepared[0]).tokenizer_path if prepared else "byte"
        if name is None:
            raise UserError(f"{prepared[0]} does not say which tokenizer made it. Set data.tokenizer.")

    def alphabet() -> str:
        paths = [path for source in (*data.train, *data.valid, *data.test) for path in source.path]
        return cached_alphabet(list(dict.fromkeys(paths)), _read_options(data), cache_dir=data.cache_dir)

    return load_tokenizer(name, alphabet=alphabet, langs=data.langs)


def open_corpora(config: Config, tokenizer: Tokenizer, *, progress: bool = False) -> Corpora:
    """Prepare what is not prepared yet, and refuse a part too small to use."""
    data = config.data

    def corpus(source: SourceConfig) -> IndexedCorpus:
        options = replace(_read_options(data), text_key=source.text_key or data.text_key)
        return open_corpus(
            source.path,
            tokenizer,
            options,
            cache_dir=data.cache_dir,
            append_eod=data.append_eod,
            progress=progress,
        )

    def windows(part: Any, training: bool = False) -> Windows:
        kind = _SAMPLES[config.samples]
        options = {key: getattr(data, key) for key in ("reset_positions", "reset_attention", "mask_eod_loss")}
        shuffled = training and (kind is not StreamWindows or data.shuffle_stream)
        length = data.seq_len if training else data.eval_seq_len or data.seq_len
        return kind(part, length, seed=config.run.seed if shuffled else None, **options)

    train: dict[str, Windows] = {}
    held_out: tuple[dict[str, Windows], ...] = ({}, {})
    for source in data.train:
        # The split has a seed of its own: another run.seed must not move validation text into training.
        first, *rest = _split(corpus(source), data)
        if first is None or (first.num_tokens <= data.seq_len and config.samples != "document"):
            raise UserError(
                f"{', '.join(source.path)} leaves {first.num_tokens if first else 0:,} tokens to train on, and "
                f"one sample needs {data.seq_len + 1:,}. Add data, or lower data.seq_len."
            )
        samples = windows(first, training=True)
        if twins := [name for name, other in train.items() if other.fingerprint == samples.fingerprint]:
            raise UserError(
                f"{source.path[0]} holds the same text as {twins[0]}. List it once, with a weight."
            )
        train[_unique_name(source, train)] = samples
        for sets, part in zip(held_out, rest, strict=False):
            if part is not None:
                sets[_unique_name(source, sets)] = windows(part)
    for sets, sources in zip(held_out, (data.valid, data.test), strict=True):
        for source in sources:
            sets[_unique_name(source, sets)] = windows(corpus(source))
    weights = [source.weight for source in data.train if source.weight is not None] or None
    corpora = Corpora(tokenizer, train, weights, *held_out)
    if train:
        DataPosition(config, corpora)  # It refuses weights that draw nothing, and too few samples.
    return corpora


def _split(corpus: IndexedCorpus, data: DataConfig) -> list[CorpusPart | None]:
    if data.split_by == "auto":
        with suppress(DataError):
            return split_corpus(corpus, data.split or [1], by="documents")
    return split_corpus(corpus, data.split or [1], by=data.split_by.replace("auto", "tokens"))


def _read_options(data: DataConfig) -> ReadOptions:
    shared = [field.name for field in fields(ReadOptions) if field.name in DataConfig.model_fields]
    return ReadOptions(**{name: getattr(data, name) for name in shared})


def _unique_name(source: SourceConfig, taken: Mapping[str, Any]) -> str:
    name = source.name or Path(source.path[0]).name
    return next(n for n in (name, *(f"{name}-{i + 2}" for i in range(len(taken)))) if n not in taken)


class DataPosition:
    """Which samples of the blend each step takes.

    When a run goes on under another blend or batch size, a new stretch begins at that step, in which each
    source continues from its own next sample.
    """

    def __init__(self, config: Config, corpora: Corpora) -> None:
        self._corpora = corpora
        self._batch, self._seq_len = config.global_batch, config.data.seq_len
        self._contents = [windows.fingerprint for windows in corpora.train.values()]
        self._recipe: list[Any] = [self._contents, corpora.weights, self._batch, self._seq_len]
        if config.samples != "packed":
            self._recipe += [config.samples, config.data.shuffle_stream and config.run.seed]
        self._streams = config.samples == "stream"
        self._retired: dict[str, int] = {}
        self._begin(0, [0] * len(self._contents))

    def _begin(self, step: int, starts: Sequence[int]) -> None:
        self._origin = step
        sources = list(self._corpora.train.values())
        self.blend = (
            RowStreams(sources, self._batch, starts=starts)
            if self._streams
            else Blend(sources, self._corpora.weights, starts=starts)
        )

    def first_sample(self, step: int) -> int:
        return (step - self._origin - 1) * self._batch

    def state_dict(self, step: int) -> dict[str, Any]:
        used = zip(self._contents, self.blend.used(self.first_sample(step + 1)), strict=True)
        return {
            "step": step,
            "recipe": self._recipe,
            "origin": self._origin,
            "starts": self.blend.starts,
            # In tokens, which keep their meaning under another sequence length.
            "used_tokens": {**self._retired, **{content: count * self._seq_len for content, count in used}},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Returns whether the saved stretch goes on."""
        self._retired = dict(state["used_tokens"])
        if state["recipe"] == self._recipe:
            self._begin(state["origin"], state["starts"])
        else:
            self._begin(state["step"], [-(-self._retired.get(c, 0) // self._seq_len) for c in self._contents])
        return state["recipe"] == self._recipe
