"""Denoising and translation: a target, given a source."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import mpu
from data_utils.sampling import IGNORE_INDEX
from data_utils.seq2seq import RESERVED, Batching, Example, Lines, PlannedBatch
from megalm.config import Config, Search
from megalm.contracts import Batch, RunModel
from megalm.corpora import LineCorpora, LinePosition
from megalm.inference import Translator, translation_scores
from megalm.runtime.formatting import format_table
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks.base import Rows, Sample, TokenTask, metric_names
from megalm.tasks.slices import RankSlice

_FIELDS = ("source", "tokens", "labels", "truncated")
_PADDING = -1  # Of a source, since the padding token may be the end token too.


class Seq2SeqTask(TokenTask):
    """The global batch is cut by the examples' stored lengths, and a rank noises only its own rows."""

    _corpora: LineCorpora

    def __init__(
        self,
        config: Config,
        corpora: LineCorpora,
        device: torch.device,
        timers: PhaseTimers | None = None,
    ) -> None:
        super().__init__(config, device, timers)
        self._classes = self._domains(corpora.train)
        self._corpora = corpora
        self._position = LinePosition(config, corpora)

    def micro_batches(self, step: int) -> list[Batch]:
        (corpora, batch), loss = self._position.batch(step), self._config.loss
        fields = [*_FIELDS, "keys", "step_keys", *(["domains"] if self._classes else [])]
        fields += ["other_tokens", "other_labels"] if loss.contrastive else []
        fields += ["twin"] if self._unifies(corpora) else []
        return self._before_step(self._broadcast(fields, self._prefetched(step), self._part_of(batch)))

    def _unifies(self, corpora: Sequence[Lines]) -> bool:
        return self._config.loss.unify_encoder and len(corpora[0].langs) == 2

    def _part_of(self, batch: PlannedBatch, micro_batch: int | None = None) -> RankSlice:
        return self._slice_of(len(batch.numbers), micro_batch, batch.longest)

    def _read_step(self, step: int) -> list[Rows]:
        corpora, batch = self._position.batch(step)
        part = self._part_of(batch)
        examples, per_row = self._step_examples(step, part.rows), self._keys(step, part)
        own = [corpora[batch.corpora[row]] for row in part.rows]
        if self._classes:
            classes = {self._corpora.train[name]: number for name, number in self._classes.items()}
            per_row["domains"] = torch.tensor(
                [classes[lines] for lines in own] + [0] * part.filler, device="cpu"
            )
        pieces = [
            rows | more
            for rows, more in zip(self._collate(examples, part), self._split(per_row, part), strict=True)
        ]
        if self._config.loss.contrastive:  # Each row takes the target of the one some way on, in a ring.
            count = len(batch.numbers)
            shift = 1 + mpu.make_key(self._config.run.seed, "contrastive", step) % max(1, count - 1)
            others = self._step_examples(step, [(row + shift) % count for row in part.rows])
            for rows, other in zip(pieces, self._collate(others, part), strict=True):
                rows.update(other_tokens=other["tokens"], other_labels=other["labels"])
        if self._unifies(corpora):
            as_source = self._corpora.maker.target_as_source
            twins = [
                e._replace(source=as_source(e, lines.langs[1]))
                for e, lines in zip(examples, own, strict=True)
            ]
            for rows, twin in zip(pieces, self._collate(twins, part), strict=True):
                rows["twin"] = twin["source"]
        return pieces

    def _step_examples(self, step: int, rows: Sequence[int]) -> list[Example]:
        (corpora, batch), seed = self._position.batch(step), self._config.run.seed
        budget = self._config.train.global_tokens
        options = {
            "batch_key": mpu.make_key(seed, "noise", step),
            "room": budget and budget // len(batch.numbers) - RESERVED,
        }
        return self._examples(
            corpora, batch, {row: mpu.make_key(seed, "noise", step, row) for row in rows}, **options
        )

    def _examples(
        self, corpora: Sequence[Lines], batch: PlannedBatch, keys: Mapping[int, int], **options: Any
    ) -> list[Example]:
        """Read and noise the rows of `batch` that have an RNG key in `keys`."""
        made = {}
        for number, lines in enumerate(corpora):
            own = [row for row in keys if batch.corpora[row] == number]
            for row, texts in zip(own, lines.read(batch.numbers[own]) if own else (), strict=True):
                made[row] = self._corpora.maker.make(texts, lines.langs, keys[row], **options)
        return [made[row] for row in keys]

    def _collate(self, examples: Sequence[Example], part: RankSlice) -> list[Rows]:
        """Cut the examples into micro-batches, each padded to its own longest example."""
        rows, pieces = [*examples, *[Example([0], [0, IGNORE_INDEX])] * part.filler], []
        multiple = self._config.parallel.sequence_shards
        for size in part.sizes:
            own, rows = rows[:size], rows[size:]
            columns = {
                "source": _padded([example.source for example in own], _PADDING, multiple),
                "tokens": _padded([example.target[:-1] for example in own], 0, multiple),
                "labels": _padded([example.target[1:] for example in own], IGNORE_INDEX, multiple),
                "truncated": np.array([example.truncated for example in own], np.int64),
            }
            pieces.append({name: torch.from_numpy(values) for name, values in columns.items()})
        return pieces

    def _held_out(self, split: str) -> dict[str, tuple[Lines, np.ndarray]]:
        limit = self._config.train.eval_samples if split == "valid" else None
        sources = self._corpora.valid if split == "valid" else self._corpora.test
        return {
            name: (lines, np.arange(min(len(lines), limit or len(lines)))) for name, lines in sources.items()
        }

    def evaluation_sets(self, split: str) -> Mapping[str, Iterator[Batch]]:
        return {name: self._evaluation_batches(*own) for name, own in self._held_out(split).items()}

    def _evaluation_batches(self, lines: Lines, numbers: np.ndarray) -> Iterator[Batch]:
        """An example's noise goes by its number, so that every validation of every run sees the same."""
        train, lengths = self._config.train, lines.lengths(numbers)
        rows = train.eval_batch and train.eval_batch * self._replicas
        rows = rows or (None if train.global_tokens else self._config.global_batch)
        for own in Batching(rows, train.global_tokens, "sorted").cut(lengths):
            batch = PlannedBatch(np.zeros_like(own), own, int(lengths[own].max()) + RESERVED)
            part = self._part_of(batch, train.eval_batch)
            keys = {row: mpu.make_key("held out", own[row]) for row in part.rows}
            reads = mpu.get_model_parallel_rank() == 0
            examples = self._examples([lines], batch, keys, training=False) if reads else None
            yield from self._broadcast(
                _FIELDS, None if examples is None else self._collate(examples, part), part
            )

    def counts(self, batch: Batch) -> Tensor:
        scored, read = batch["labels"] != IGNORE_INDEX, batch["source"] != _PADDING
        real = scored[:, :1]  # A filler row is not.
        tallies = (~scored & real, read & real, ~read & real, real, batch["truncated"])
        once = mpu.get_context_parallel_rank() == 0
        return torch.cat([super().counts(batch), torch.stack([tally.sum() for tally in tallies]) * once])

    def summarize(self, tallies: Sequence[int]) -> dict[str, float]:
        target, *_, target_padding, source, source_padding, examples, truncated = tallies
        padding = source_padding + target_padding
        return {
            **super().summarize(tallies),
            "padding": round(padding / max(1, padding + source + target), 4),
            "count/examples": examples,
            "count/truncated": truncated,
            "count/source_tokens": source,
            "count/source_padding": source_padding,
            "count/target_tokens": target,
            "count/target_padding": target_padding,
        }

    def _run(self, model: Any, batch: Batch, **options: Any) -> Any:
        keys = {"keys": batch["keys"], "step_key": batch["step_keys"][0]} if "keys" in batch else {}
        source = batch["source"]
        return model(
            source.clamp(min=0),
            batch["tokens"],
            source != _PADDING,
            labels=batch["labels"],
            **keys,
            **options,
        )

    def _translated(self, split: str) -> dict[str, tuple[Lines, np.ndarray]]:
        return {
            name: own
            for name, own in self._held_out(split).items()
            if own[0].langs[1:] and self._config.translate.metrics
        }

    def scores(self, split: str, run: RunModel, world: World) -> dict[str, float]:
        config, found = self._config.translate, {}
        for name, (lines, numbers) in self._translated(split).items():
            sources, references = zip(*lines.read(numbers), strict=True)
            clipped = [self._corpora.maker.clipped_source(text) for text in sources]
            texts = run({}, lambda model, _: self._translate(model, world, clipped, lines.langs))  # noqa: B023
            found[name] = translation_scores(
                texts, references, config.bleu_tokenizer, config.lowercase, language=lines.langs[1]
            )
        metrics: dict[str, float] = {}
        for metric in ("bleu", "chrf"):
            values = [own[metric] for own in found.values()]
            metrics.update(zip(metric_names(metric, found), [fmean(values or [0]), *values], strict=False))
        return metrics

    def _translate(
        self, model: nn.Module, world: World, sources: Sequence[str], langs: Sequence[str]
    ) -> list[str]:
        config = self._config
        shares = config.parallel.backend != "ddp" or config.parallel.expert > 1
        shards = mpu.get_data_parallel_group() if shares else None
        options: Any = {"config": config.model, "device": self._device, "in_step_with": shards}
        translator = Translator(model, self._corpora.tokenizer, None, world, config.data.seq_len, **options)
        settings = config.translate.model_dump(include=set(Search.model_fields))
        return translator.translate(
            sources, langs[0], langs[1], batch_size=config.translate.batch, **settings
        )

    def metric_names(self) -> list[str]:
        scored = [metric_names(f"valid_{metric}", self._translated("valid")) for metric in ("bleu", "chrf")]
        return metric_names("valid_loss", self._corpora.valid) + scored[0] + scored[1]

    def state_dict(self, step: int) -> dict[str, Any]:
        return self._position.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()  # What was read ahead is of the old position.
        self._position.load_state_dict(state)

    @property
    def typical_length(self) -> int:
        examples, labels = self._position.typical()
        return round(labels / examples)

    def epochs(self, step: int) -> dict[str, float]:
        outlook = self._position.outlook(step)
        return {name: outlook[lines.fingerprint][1] for name, lines in self._corpora.train.items()}

    def describe(self, steps: int) -> list[str]:
        (examples, labels), outlook = self._position.typical(), self._position.outlook(steps)
        rows = [["Corpus", "Examples", "Share", "Read by the end", "Truncated", "Blank", "File"]]
        for name, lines in self._corpora.train.items():
            share, repeats = outlook[lines.fingerprint]
            counts = (f"{lines.overlong:,}", f"{lines.blank:,}")
            rows.append(
                [name, f"{len(lines):,}", f"{share:.1%}", f"{repeats:.3g} times", *counts, lines.name]
            )
        table = format_table(rows)
        return [f"{steps:,} steps of about {examples:,.0f} examples and {labels:,.0f} target tokens.", *table]

    def preview(self, count: int) -> list[dict[str, str]]:
        """The first example of each step, since a step's examples resemble one another."""
        decode = self._corpora.tokenizer.decode
        examples = [self._step_examples(step, range(1))[0] for step in range(1, count + 1)]
        return [
            {"encoder": decode(source), "decoder": decode(target[:-1]), "labels": decode(target[1:])}
            for source, target, _ in examples
        ]

    def sources_of(self, step: int) -> list[str]:
        corpora, batch = self._position.batch(step)
        names = {lines: name for name, lines in self._corpora.train.items()}
        return [names[corpora[number]] for number in batch.corpora]

    def sample(self, step: int, row: int) -> Sample:
        corpora, batch = self._position.batch(step)
        source, target, _ = self._step_examples(step, [row])[0]
        file, document = corpora[batch.corpora[row]].origin(batch.numbers[row])
        origins = [(file, document, None)] * (len(target) - 1)
        return Sample(np.array(target[:-1]), np.array(target[1:]), origins, source)


def _padded(rows: Sequence[Sequence[int]], fill: int, multiple: int) -> np.ndarray:
    table = np.full((len(rows), math.ceil(max(map(len, rows)) / multiple) * multiple), fill, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
