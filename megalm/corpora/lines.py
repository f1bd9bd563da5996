"""An encoder-decoder's monolingual and parallel corpora, and the position that a run has reached in them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import mpu
from data_utils import seq2seq
from data_utils.draws import Draws
from data_utils.preparation import MarkerCensus
from data_utils.readers import Record
from data_utils.seq2seq import Batching, BatchPlan, ExampleMaker, Lines, PlannedBatch, Progress
from data_utils.tokenization import Tokenizer
from megalm.config import Config, PairConfig, language_of
from megalm.corpora.inputs import read_options, unique_name
from megalm.corpora.splits import SplitSource, describe_sources, split_conflict
from megalm.runtime.errors import UserError

_TRIED = 200
_SEARCHED_FOR_MARKERS = 1000
_BLOCK = 10
_MONOLINGUAL, _PARALLEL = 0, 1


@dataclass(frozen=True)
class LineCorpora:
    """By name: a language, or a direction such as `en-de`."""

    tokenizer: Tokenizer
    maker: ExampleMaker
    train: dict[str, Lines]
    valid: dict[str, Lines]
    test: dict[str, Lines]
    splits: dict[str, SplitSource] = field(default_factory=dict)

    def identity(self) -> dict[str, Any]:
        """What the training data is, wherever its files lie."""
        sources = describe_sources(
            {name: lines.fingerprint for name, lines in self.train.items()}, self.splits
        )
        return {"tokenizer": self.tokenizer.fingerprint, "sources": sources, "weights": None}

    def split_conflict(self, saved: Mapping[str, Any]) -> str | None:
        """Why text may have changed sides of `data.split` since a run whose `identity` was `saved`, or None."""
        return split_conflict(self.identity()["sources"], self.splits, saved["sources"])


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

    training = _without_twins(opened(data.mono, data.parallel))
    train: dict[str, Lines] = {}
    valid: dict[str, Lines] = {}
    test: dict[str, Lines] = {}
    for name, lines in training:
        if data.special_tokens == "auto":
            _refuse_markers(lines, tokenizer)
        parts: Sequence[Lines | None] = [lines]
        if data.split:
            parts = lines.split(data.split, dealt=data.split_by != "tokens", assignment=data.split_assignment)
        for into, part in zip((train, valid, test), parts, strict=False):
            if part is not None:
                into[unique_name(name, into)] = part
    splits = {
        name: SplitSource(part.text_fingerprint, part.rule, part.files, part.borrowed, part.document_text)
        for name, part in train.items()
        if valid or test
    }
    for name, lines in _without_twins(opened(data.valid_mono, data.valid_parallel)):
        valid[unique_name(name, valid)] = lines
    return LineCorpora(tokenizer, maker, train, valid, test, splits)


def _without_twins(corpora: Iterator[tuple[str, Lines]]) -> Iterator[tuple[str, Lines]]:
    """The corpora, as long as none has the same examples as an earlier one."""
    seen = set()
    for name, lines in corpora:
        if lines.fingerprint in seen:
            raise UserError(f"{lines.name} is listed twice for {'-'.join(lines.langs)}. List it once.")
        seen.add(lines.fingerprint)
        yield name, lines


def _refuse_markers(lines: Lines, tokenizer: Tokenizer) -> None:
    """An encoder-decoder adds its own tags, and would spell out any that the text holds. A sample is looked at."""
    census = MarkerCensus(tokenizer, can_read_markers=False)
    numbers = np.arange(0, len(lines), math.ceil(len(lines) / _SEARCHED_FOR_MARKERS))
    for sides in lines.read(numbers):
        census.count(Record("\n".join(sides)), lines.name)
    census.check()


class _Recipe(NamedTuple):
    """What decides the batches, in the form that a checkpoint holds."""

    contents: list[str]
    batching: dict[str, Any]
    parallel_share: str
    temperature: float
    seed: int


class LinePosition:
    """Which batch each step takes. Each kind of data has its plan, and its exact share of every ten steps.

    When a run resumes with other corpora or batches, new plans begin at that step, the origin. They draw the
    examples that each corpus has not yet given in its epoch, and only then begin its next.
    """

    def __init__(self, config: Config, corpora: LineCorpora) -> None:
        data, budget = config.data, config.train.global_tokens
        self._config, self._maker = config, corpora.maker
        self._corpora = {lines.fingerprint: lines for lines in corpora.train.values()}
        has_kind = [any(len(lines.langs) == sides for lines in corpora.train.values()) for sides in (1, 2)]
        share = Fraction(str(data.parallel_share) if all(has_kind) else int(has_kind[1]))
        batching = Batching(None if budget else config.global_batch, budget, data.order, data.buckets)
        self._configured = _Recipe(
            list(self._corpora), asdict(batching), str(share), data.temperature, config.run.seed
        )
        self._begin(self._configured, 0, {}, (0, 0.0), epochs=config.train.epochs)

    def _begin(
        self,
        recipe: _Recipe,
        origin: int,
        progress: Mapping[str, Progress],
        consumed: tuple[int, float],
        *,
        finish_epochs: bool = False,
        epochs: float | None = None,
        bookmarks: Sequence[Sequence[int]] = ((), ()),
    ) -> None:
        """Plan the steps after `origin`. `progress`, by text fingerprint, and `consumed` are as of that step."""
        self._recipe, self._origin, self._finish_epochs = recipe, origin, finish_epochs
        self._epochs = epochs
        self._progress_at_origin, self._consumed_at_origin = dict(progress), consumed
        self._share = Fraction(recipe.parallel_share)
        self._plans: dict[int, BatchPlan] = {}
        corpora = [self._corpora[content] for content in recipe.contents]
        for kind in (_MONOLINGUAL, _PARALLEL):
            if own := [lines for lines in corpora if len(lines.langs) == kind + 1]:
                self._plans[kind] = BatchPlan(
                    own,
                    Batching(**recipe.batching),
                    seed=recipe.seed,
                    temperature=recipe.temperature,
                    progress=[
                        progress.get(lines.text_fingerprint, Progress(lines.fingerprint)) for lines in own
                    ],
                    finish_epochs=finish_epochs,
                    epochs=epochs,
                    bookmark=bookmarks[kind],
                )

    def _batches_after(self, step: int) -> tuple[int, int]:
        """How many monolingual and parallel ones."""
        blocks, rest = divmod(step - self._origin, _BLOCK)
        # In a shuffled order, or every step that is logged could be of one kind.
        turns = Draws(mpu.make_key(self._recipe.seed, "kinds", blocks)).shuffled(range(_BLOCK))[:rest]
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

    def _noise_decides_labels(self, plan: BatchPlan) -> bool:
        return len(plan.corpora[0].langs) == 1 and self._config.noise.objective in ("span_prediction", "ul2")

    def _typical_labels(self, plan: BatchPlan) -> float:
        labels = plan.typical()[1]
        if not self._noise_decides_labels(plan):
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
            for lines, share, progress in zip(plan.corpora, plan.shares, plan.progress, strict=True):
                per_step = of_steps * plan.typical()[0] * share
                found[lines.fingerprint] = (
                    per_step / total,
                    (progress.count + per_step * (steps - self._origin)) / len(lines),
                )
        return found

    def consumed(self, step: int) -> tuple[int, float]:
        """The examples and the label tokens of the steps from 1 to `step`, over all changes of the batch.

        Where noise decides a target's length, its labels are an estimate. `step` must not be before the
        last change.
        """
        if step < self._origin:
            raise ValueError(f"Step {step} is before the last change of the batches, at step {self._origin}")
        examples, labels = self._consumed_at_origin
        for kind, plan in self._plans.items():
            own_examples, subwords = plan.consumed(self._batches_after(step)[kind])
            examples += own_examples
            if self._noise_decides_labels(plan):
                labels += own_examples * self._typical_labels(plan)
            else:
                labels += subwords + own_examples * self._maker.frame_labels(plan.corpora[0].langs[-1])
        return examples, labels

    def _progress_after(self, step: int) -> dict[str, Progress]:
        """By text fingerprint. It keeps the corpora that were taken out, which may be put back later."""
        found = dict(self._progress_at_origin)
        for kind, plan in self._plans.items():
            progress = plan.progress_after(self._batches_after(step)[kind])
            found.update(zip((lines.text_fingerprint for lines in plan.corpora), progress, strict=True))
        return found

    def state_dict(self, step: int) -> dict[str, Any]:
        """Enough to go on with the same plans, and to begin others at `step`."""
        bookmarks: list[list[int]] = [[], []]
        for kind, plan in self._plans.items():
            bookmarks[kind] = list(plan.bookmark_at(self._batches_after(step)[kind]))
        return {
            "step": step,
            "consumed": list(self.consumed(step)),
            "progress": _progress_to_json(self._progress_after(step)),
            "recipe": list(self._recipe),
            "origin": self._origin,
            "consumed_at_origin": list(self._consumed_at_origin),
            "progress_at_origin": _progress_to_json(self._progress_at_origin),
            "finish_epochs": self._finish_epochs,
            "epochs": self._epochs,
            "bookmarks": bookmarks,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "progress" not in state:
            state = self._from_first_release(state)
        epochs = self._config.train.epochs
        ends_as_planned = state.get("epochs") is None or epochs in (None, state["epochs"])
        if state["recipe"] == list(self._configured) and ends_as_planned:
            self._begin(
                self._configured,
                state["origin"],
                _progress_from_json(state["progress_at_origin"]),
                tuple(state["consumed_at_origin"]),
                finish_epochs=state["finish_epochs"],
                epochs=state["epochs"],
                bookmarks=state["bookmarks"],
            )
        else:
            progress = _progress_from_json(state["progress"])
            self._begin(
                self._configured,
                state["step"],
                progress,
                tuple(state["consumed"]),
                finish_epochs=True,
                epochs=epochs,
            )

    def _from_first_release(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Today's state for one of version 0.1.0, which held the plans but counted only whole pools.

        Drawing its last pools again shows what was read. That needs all of its corpora: if one is gone, the
        others go on after those pools.
        """
        recipe, step, origin = _Recipe(*state["recipe"]), state["step"], state["origin"]

        def progress(counts: Mapping[str, int]) -> dict[str, Progress]:
            return {
                lines.text_fingerprint: Progress(content, counts[content])
                for content, lines in self._corpora.items()
                if content in counts
            }

        def estimated(steps: int) -> tuple[int, float]:
            examples, labels = self.typical()
            return round(steps * examples), steps * labels

        if not set(recipe.contents) <= self._corpora.keys():
            self._begin(self._configured._replace(batching=recipe.batching), 0, {}, (0, 0.0))
            used = _progress_to_json(progress(state["used"]))
            return {**state, "progress": used, "consumed": estimated(step)}

        self._begin(recipe, origin, {}, (0, 0.0))
        bookmarks: list[list[int]] = [[], []]
        for kind, plan in self._plans.items():
            pool, batches = state["bookmarks"][kind]
            examples_in_batch, labels_in_example = plan.typical()
            bookmarks[kind] = [pool, batches, round(batches * examples_in_batch * (labels_in_example - 1))]
        self._begin(recipe, origin, progress(state["starts"]), estimated(origin), bookmarks=bookmarks)
        return self.state_dict(step)


def _progress_to_json(progress: Mapping[str, Progress]) -> dict[str, Any]:
    return {text: own.to_json() for text, own in progress.items()}


def _progress_from_json(stored: Mapping[str, Any]) -> dict[str, Progress]:
    return {text: Progress.from_json(own) for text, own in stored.items()}
