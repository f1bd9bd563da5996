"""An encoder-decoder's monolingual and parallel corpora, and the position that a run has reached in them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import mpu
from data_utils import seq2seq
from data_utils.keyed_random import KeyedRandom
from data_utils.preparation import MarkerCensus
from data_utils.readers import Record
from data_utils.seq2seq import Batching, BatchPlan, ExampleMaker, Lines, PlannedBatch, Progress
from data_utils.tokenization import Tokenizer
from megalm.config import Config, PairConfig, language_of
from megalm.corpora.inputs import read_options, unique_name
from megalm.corpora.splits import SplitSource, describe_sources, split_conflict
from megalm.runtime.errors import UserError

_MEASURED_EXAMPLES = 200
_SEARCHED_FOR_MARKERS = 1000
_CYCLE_STEPS = 10
_MONOLINGUAL, _PARALLEL = 0, 1


@dataclass(frozen=True)
class LineCorpora:
    """An encoder-decoder's corpora, keyed by language or by direction, such as `en-de`."""

    tokenizer: Tokenizer
    maker: ExampleMaker
    train: dict[str, Lines]
    valid: dict[str, Lines]
    test: dict[str, Lines]
    splits: dict[str, SplitSource] = field(default_factory=dict)

    def identity(self) -> dict[str, Any]:
        """Describe the training data by its content, not its paths, for a checkpoint."""
        contents = {name: lines.fingerprint for name, lines in self.train.items()}
        sources = describe_sources(contents, self.splits)
        return {"tokenizer": self.tokenizer.fingerprint, "sources": sources, "weights": None}

    def split_conflict(self, saved: Mapping[str, Any]) -> str | None:
        """Return why text may have moved between splits since the `saved` identity, or None if it has not."""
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
        cache = data.cache_dir
        for name, paths in mono.items():
            lang, reading = language_of(name), read_options(data)
            yield name, seq2seq.open_mono(paths, lang, tokenizer, options, reading, cache_dir=cache)
        for pair in pairs:
            langs = [pair.from_, pair.to]
            lines = seq2seq.open_parallel(
                pair.source, pair.target, langs, tokenizer, options, data.encoding, cache_dir=cache
            )
            yield "-".join(langs), lines

    training = _refuse_duplicates(opened(data.mono, data.parallel))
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
    for name, lines in _refuse_duplicates(opened(data.valid_mono, data.valid_parallel)):
        valid[unique_name(name, valid)] = lines
    return LineCorpora(tokenizer, maker, train, valid, test, splits)


def _refuse_duplicates(corpora: Iterator[tuple[str, Lines]]) -> Iterator[tuple[str, Lines]]:
    """Yield the corpora, and raise UserError if one has the same examples as an earlier one."""
    seen = set()
    for name, lines in corpora:
        if lines.fingerprint in seen:
            raise UserError(f"{lines.name} is listed twice for {'-'.join(lines.langs)}. List it once.")
        seen.add(lines.fingerprint)
        yield name, lines


def _refuse_markers(lines: Lines, tokenizer: Tokenizer) -> None:
    """Refuse a corpus whose text has tags of its own, since they would be encoded as text. This checks a sample."""
    census = MarkerCensus(tokenizer, can_read_markers=False)
    numbers = np.arange(0, len(lines), math.ceil(len(lines) / _SEARCHED_FOR_MARKERS))
    for sides in lines.read(numbers):
        census.count(Record("\n".join(sides)), lines.name)
    census.check()


class _PlanSettings(NamedTuple):
    """The settings that determine the batches, in the form that a checkpoint stores as "recipe"."""

    contents: list[str]
    batching: dict[str, Any]
    parallel_share: str
    temperature: float
    seed: int


class LinePosition:
    """Maps steps to batches. Monolingual and parallel data each have a plan, and an exact share of every ten steps.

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
        self._configured = _PlanSettings(
            list(self._corpora), asdict(batching), str(share), data.temperature, config.run.seed
        )
        self._begin(self._configured, 0, {}, (0, 0.0), epochs=config.train.epochs)

    def _begin(
        self,
        recipe: _PlanSettings,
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
            if of_kind := [lines for lines in corpora if len(lines.langs) == kind + 1]:
                read = [progress.get(c.text_fingerprint, Progress(c.fingerprint)) for c in of_kind]
                self._plans[kind] = BatchPlan(
                    of_kind,
                    Batching(**recipe.batching),
                    seed=recipe.seed,
                    temperature=recipe.temperature,
                    progress=read,
                    finish_epochs=finish_epochs,
                    epochs=epochs,
                    bookmark=bookmarks[kind],
                )

    def _batches_after(self, step: int) -> tuple[int, int]:
        """Return the numbers of monolingual and of parallel batches from the origin up to `step`."""
        cycles, rest = divmod(step - self._origin, _CYCLE_STEPS)
        # Each cycle is shuffled. Otherwise every logged step could be of the same kind.
        rng = KeyedRandom(mpu.make_key(self._recipe.seed, "kinds", cycles))
        slots = rng.shuffled(range(_CYCLE_STEPS))[:rest]
        before, after = (math.floor(n * _CYCLE_STEPS * self._share) for n in (cycles, cycles + 1))
        parallel = before + sum(slot < after - before for slot in slots)
        return step - self._origin - parallel, parallel

    def batch(self, step: int) -> tuple[Sequence[Lines], PlannedBatch]:
        before = self._batches_after(step - 1)
        kind = self._batches_after(step)[1] - before[1]
        return self._plans[kind].corpora, self._plans[kind][before[kind]]

    def _weighted(self) -> list[tuple[BatchPlan, float]]:
        return [(plan, float(self._share if kind else 1 - self._share)) for kind, plan in self._plans.items()]

    def typical(self) -> tuple[float, float]:
        """Return the mean number of examples and of labels in a step."""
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
            numbers = np.arange(0, len(lines), math.ceil(len(lines) / _MEASURED_EXAMPLES))
            for key, texts in enumerate(lines.read(numbers)):
                kept += len(self._maker.make(texts, lines.langs, key, batch_key=key).target) - 1
            whole += int(lines.lengths(numbers).sum()) + len(numbers)
        return labels * kept / whole

    def outlook(self, steps: int) -> dict[str, tuple[float, float]]:
        """Map each corpus's fingerprint to its share of the examples, and its number of epochs after `steps`."""
        total, found = self.typical()[0], {}
        for plan, step_share in self._weighted():
            for lines, share, progress in zip(plan.corpora, plan.shares, plan.progress, strict=True):
                per_step = step_share * plan.typical()[0] * share
                examples_read = progress.count + per_step * (steps - self._origin)
                found[lines.fingerprint] = per_step / total, examples_read / len(lines)
        return found

    def consumed(self, step: int) -> tuple[int, float]:
        """Return the number of examples and of label tokens in steps 1 to `step`, across all changes of batch size.

        Where noise decides a target's length, its labels are an estimate. `step` must not be before the
        last change.
        """
        if step < self._origin:
            raise ValueError(f"Step {step} is before the last change of the batches, at step {self._origin}")
        examples, labels = self._consumed_at_origin
        for kind, plan in self._plans.items():
            plan_examples, subwords = plan.consumed(self._batches_after(step)[kind])
            examples += plan_examples
            if self._noise_decides_labels(plan):
                labels += plan_examples * self._typical_labels(plan)
            else:
                labels += subwords + plan_examples * self._maker.frame_labels(plan.corpora[0].langs[-1])
        return examples, labels

    def _progress_after(self, step: int) -> dict[str, Progress]:
        """Return the progress by text fingerprint. Removed corpora are kept, since they may be added again."""
        found = dict(self._progress_at_origin)
        for kind, plan in self._plans.items():
            progress = plan.progress_after(self._batches_after(step)[kind])
            found.update(zip((lines.text_fingerprint for lines in plan.corpora), progress, strict=True))
        return found

    def state_dict(self, step: int) -> dict[str, Any]:
        """Return the state needed to continue the same plans, or to begin new ones at `step`."""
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
            state = self._upgrade_state(state)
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
            progress, consumed = _progress_from_json(state["progress"]), tuple(state["consumed"])
            self._begin(
                self._configured, state["step"], progress, consumed, finish_epochs=True, epochs=epochs
            )

    def _upgrade_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a state saved by version 0.1.0, which held the plans but counted only whole pools.

        Drawing its last pools again shows what was read. That needs all of its corpora: if one is gone, the
        others go on after those pools.
        """
        recipe, step, origin = _PlanSettings(*state["recipe"]), state["step"], state["origin"]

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
    return {text: entry.to_json() for text, entry in progress.items()}


def _progress_from_json(stored: Mapping[str, Any]) -> dict[str, Progress]:
    return {text: Progress.from_json(entry) for text, entry in stored.items()}
