"""An encoder-decoder's monolingual and parallel corpora, and the position that a run has reached in them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

import numpy as np

import mpu
from data_utils import seq2seq
from data_utils.draws import Draws
from data_utils.seq2seq import Batching, BatchPlan, ExampleMaker, Lines, PlannedBatch
from data_utils.tokenization import Tokenizer
from megalm.config import Config, PairConfig, language_of
from megalm.corpora._inputs import read_options, unique_name
from megalm.errors import UserError

_TRIED = 200
_BLOCK = 10


@dataclass(frozen=True)
class LineCorpora:
    """By name: a language, or a direction such as `en-de`."""

    tokenizer: Tokenizer
    maker: ExampleMaker
    train: dict[str, Lines]
    valid: dict[str, Lines]
    test: dict[str, Lines]

    def identity(self) -> dict[str, Any]:
        """What the training data is, wherever its files lie."""
        sources = [{"name": name, "content": lines.fingerprint} for name, lines in self.train.items()]
        return {"tokenizer": self.tokenizer.fingerprint, "sources": sources, "weights": None}

    def steps(self, config: Config) -> int:
        """A length in tokens or epochs goes by the mean batch."""
        train, (examples, tokens) = config.train, LinePosition(config, self).typical()
        if train.epochs:
            return math.ceil(round(train.epochs * sum(map(len, self.train.values())) / examples, 6))
        return train.steps or math.ceil((train.tokens or 0) / tokens)


def open_lines(config: Config, tokenizer: Tokenizer) -> LineCorpora:
    data, noise = config.data, config.noise
    limit, key = min(
        (data.seq_len, "data.seq_len"), (config.train.global_tokens or data.seq_len, "train.global_tokens")
    )
    if limit <= seq2seq.RESERVED:
        raise UserError(f"{key} is {limit}, which leaves no room for text beside the tags.")
    limits = data.model_dump(
        include={"max_words", "max_source_words", "max_target_words", "windows", "window_delimiter"}
    )
    options = seq2seq.LineOptions(
        limit - seq2seq.RESERVED,
        documents=noise.documents,
        sentence_delimiter=noise.sentence_delimiter,
        **limits,
    )
    maker = ExampleMaker(
        seq2seq.TokenLayout(config.model.token_layout or "mbart", tokenizer),
        options,
        seq2seq.Noise(**noise.model_dump(exclude={"documents", "sentence_delimiter"})),
    )

    def opened(mono: Mapping[str, list[str]], pairs: Sequence[PairConfig]) -> Iterator[tuple[str, Lines]]:
        for langs in (*([language_of(name)] for name in mono), *([pair.from_, pair.to] for pair in pairs)):
            maker.check(langs)
        for name, paths in mono.items():
            yield (
                name,
                seq2seq.open_mono(
                    paths, language_of(name), tokenizer, options, read_options(data), cache_dir=data.cache_dir
                ),
            )
        for pair in pairs:
            yield (
                f"{pair.from_}-{pair.to}",
                seq2seq.open_parallel(
                    pair.source,
                    pair.target,
                    (pair.from_, pair.to),
                    tokenizer,
                    options,
                    data.encoding,
                    cache_dir=data.cache_dir,
                ),
            )

    sets: tuple[dict[str, Lines], ...] = ({}, {}, {})

    def add(into: dict[str, Lines], name: str, lines: Lines | None) -> None:
        if lines is not None and any(lines.fingerprint == other.fingerprint for other in into.values()):
            raise UserError(f"{lines.name} is listed twice for {'-'.join(lines.langs)}. List it once.")
        if lines is not None:
            into[unique_name(name, into)] = lines

    for name, lines in opened(data.mono, data.parallel):
        parts = lines.split(data.split, dealt=data.split_by != "tokens") if data.split else [lines]
        for into, part in zip(sets, parts, strict=False):
            add(into, name, part)
    for name, lines in opened(data.valid_mono, data.valid_parallel):
        add(sets[1], name, lines)
    return LineCorpora(tokenizer, maker, *sets)


class LinePosition:
    """Which batch each step takes. Each kind of data has its plan, and its exact share of every ten steps.

    When a run goes on under other corpora or batches, new plans begin at that step, in which each corpus
    continues after its last pool.
    """

    def __init__(self, config: Config, corpora: LineCorpora) -> None:
        data, budget = config.data, config.train.global_tokens
        self._config, self._maker = config, corpora.maker
        self._kinds = [
            [lines for lines in corpora.train.values() if len(lines.langs) == sides] for sides in (1, 2)
        ]
        self._share = Fraction(str(data.parallel_share) if all(self._kinds) else int(bool(self._kinds[1])))
        self._batching = Batching(None if budget else config.global_batch, budget, data.order, data.buckets)
        contents = [lines.fingerprint for lines in corpora.train.values()]
        self._recipe = [contents, asdict(self._batching), str(self._share), data.temperature, config.run.seed]
        self._begin(0, {}, [(0, 0)] * 2)

    def _begin(self, step: int, starts: Mapping[str, int], bookmarks: Sequence[Sequence[int]]) -> None:
        self._origin, self._starts = step, dict(starts)
        self._plans = {
            kind: BatchPlan(
                corpora,
                self._batching,
                seed=self._config.run.seed,
                temperature=self._config.data.temperature,
                starts=[starts.get(lines.fingerprint, 0) for lines in corpora],
                bookmark=bookmarks[kind],
            )
            for kind, corpora in enumerate(self._kinds)
            if corpora
        }

    def _batches_after(self, step: int) -> tuple[int, int]:
        """How many monolingual and parallel ones."""
        blocks, rest = divmod(step - self._origin, _BLOCK)
        # In a shuffled order, or every step that is logged could be of one kind.
        turns = Draws(mpu.make_key(self._config.run.seed, "kinds", blocks)).shuffled(range(_BLOCK))[:rest]
        before, after = (math.floor(n * _BLOCK * self._share) for n in (blocks, blocks + 1))
        parallel = before + sum(turn < after - before for turn in turns)
        return step - self._origin - parallel, parallel

    def batch(self, step: int) -> tuple[Sequence[Lines], PlannedBatch]:
        before = self._batches_after(step - 1)
        kind = self._batches_after(step)[1] - before[1]
        return self._plans[kind].corpora, self._plans[kind][before[kind]]

    def _weighted(self) -> list[tuple[BatchPlan, float]]:
        return [(plan, float(self._share if kind else 1 - self._share)) for kind, plan in self._plans.items()]

    def typical(self) -> tuple[float, float]:
        """The examples and the labels of a mean step."""
        sizes = [(share * plan.typical()[0], self._typical_labels(plan)) for plan, share in self._weighted()]
        return sum(examples for examples, _ in sizes), sum(examples * labels for examples, labels in sizes)

    def _typical_labels(self, plan: BatchPlan) -> float:
        labels = plan.typical()[1]
        if plan.corpora[0].langs[1:] or self._config.noise.objective not in ("span_prediction", "ul2"):
            return labels
        kept = whole = 0  # A span list is only a part of its text.
        for lines in plan.corpora:
            numbers = np.arange(0, len(lines), -(-len(lines) // _TRIED))
            made = (
                self._maker.make(texts, lines.langs, key, batch_key=key)
                for key, texts in enumerate(lines.read(numbers))
            )
            kept += sum(len(example.target) - 1 for example in made)
            whole += int(lines.lengths(numbers).sum()) + len(numbers)
        return labels * kept / whole

    def outlook(self, steps: int) -> dict[str, tuple[float, float]]:
        """By fingerprint: a corpus's share of the examples, and how often it will have been read after `steps`."""
        total, found = self.typical()[0], {}
        for plan, of_steps in self._weighted():
            for lines, share, start in zip(plan.corpora, plan.shares, plan.starts, strict=True):
                per_step = of_steps * plan.typical()[0] * share
                found[lines.fingerprint] = (
                    per_step / total,
                    (start + per_step * (steps - self._origin)) / len(lines),
                )
        return found

    def state_dict(self, step: int) -> dict[str, Any]:
        used, bookmarks = dict(self._starts), [[0, 0], [0, 0]]
        for kind, plan in self._plans.items():
            batches = self._batches_after(step)[kind]
            used.update(zip((lines.fingerprint for lines in plan.corpora), plan.used(batches), strict=True))
            bookmarks[kind] = list(plan.bookmark_at(batches))
        stretch = {
            "recipe": self._recipe,
            "origin": self._origin,
            "starts": self._starts,
            "bookmarks": bookmarks,
        }
        return {"step": step, "used": used, **stretch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["recipe"] == self._recipe:
            self._begin(state["origin"], state["starts"], state["bookmarks"])
        else:
            self._begin(state["step"], state["used"], [(0, 0)] * 2)
