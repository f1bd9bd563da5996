"""Analyzers: accuracy by category, attention pictures and run time."""

import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megalm.config import Size
from megalm.frontends.experiment.data import DataLoaderFactory, Encoded
from megalm.frontends.experiment.model import Model
from megalm.frontends.experiment.predictions import judged
from megalm.frontends.experiment.registry import Registrable
from megalm.frontends.experiment.tokenizers import Tokenizer
from megalm.runtime.extras import import_extra
from megalm.runtime.memory import TensorMemory

_MOST_LABELS = 60


class Analyzer(Registrable):
    """A subclass defines `analyze`, and writes its files to `analysis_root`. Its PNG pictures go into the report.

    It runs on rank 0, and `model.module` is whole. `logger(values)` sends values to the tracker alone.
    """

    reads_predictions = False  # If so, they are made first.

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        logger: Callable[[Mapping[str, Any]], None],
        dl_factory: DataLoaderFactory,
        exp_root: Path,
        split: str,
        analysis_root: Path,
        require_best_model: bool = False,
    ) -> None:
        self.model, self.tokenizer, self.logger, self.dl_factory = model, tokenizer, logger, dl_factory
        self.exp_root, self.split, self.analysis_root = exp_root, split, analysis_root
        self.require_best_model = require_best_model
        self.logged: dict[str, Any] = {}

    def analyze(self) -> None:
        """Examine the model on `split`. Report numbers with `log`, and write files to `analysis_root`."""
        raise NotImplementedError

    def log(self, values: Mapping[str, Any]) -> None:
        """For log.json and the tracker."""
        self.logged.update(
            {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}
        )

    def predictions(self) -> list[tuple[dict[str, Any], str, bool]]:
        """Each example, its prediction, and whether that is right."""
        return judged(self.exp_root, self.dl_factory, self.split)

    @cached_property
    def categories(self) -> dict[Any, list[int]]:
        """The places of each one's examples in the split. Numbers come first, in their order."""
        found: dict[Any, list[int]] = {}
        for place, example in enumerate(self.dl_factory.examples(self.split)):
            own = example["category"]
            found.setdefault(own if isinstance(own, int | float) else str(own), []).append(place)
        return dict(sorted(found.items(), key=lambda item: (isinstance(item[0], str), item[0])))

    def _batch(self, items: Sequence[Encoded]) -> dict[str, Tensor]:
        return {name: values.to(self.model.device) for name, values in self.dl_factory.collate(items).items()}


def _figure(width: float, height: float) -> Any:
    return import_extra("matplotlib.figure", "An analyzer's plot").Figure(
        (width, height), layout="constrained"
    )


def _by_category(axes: Any, categories: Sequence[Any]) -> Sequence[Any]:
    """Label the x axis, and return each category's place on it."""
    axes.set_xlabel("category")
    axes.grid(alpha=0.3)
    if not any(isinstance(category, str) for category in categories):
        axes.xaxis.get_major_locator().set_params(integer=True)
        return categories
    axes.set_xticks(
        range(len(categories)),
        [str(own)[:24] for own in categories],
        rotation=45,
        ha="right",
        parse_math=False,
    )
    return range(len(categories))


@Analyzer.register("seq2seq")
class Seq2SeqAnalyzer(Analyzer):
    """The edit distance is Levenshtein's, in words."""

    reads_predictions = True

    def analyze(self) -> None:
        from nltk import edit_distance

        rows = [
            (example["target"].split(), text.split(), right) for example, text, right in self.predictions()
        ]
        measures: dict[str, list[float]] = {
            "acc": [right for _, _, right in rows],
            "editDistance": [0 if gold == words else edit_distance(gold, words) for gold, words, _ in rows],
        }
        for name, values in measures.items():
            for category, places in {**self.categories, "overall": range(len(rows))}.items():
                mean = statistics.fmean(values[place] for place in places)
                self.log({f"pred/{self.split}_{name}_{category}": round(mean, 4)})
        figure = _figure(7, 3.2)
        axes = figure.add_subplot(
            ylim=(0, 1.02), ylabel="accuracy", title=f"Accuracy by category: {self.split}", axisbelow=True
        )
        shares = [statistics.fmean(measures["acc"][n] for n in places) for places in self.categories.values()]
        axes.plot(_by_category(axes, list(self.categories)), shares, marker="o", clip_on=False)
        figure.savefig(self.analysis_root / "accuracy.png", dpi=100)


@Analyzer.register("attention")
class AttentionAnalyzer(Analyzer):
    """Over the gold target. The tensors have each head, and the pictures their mean."""

    def __init__(self, num_examples_per_category: Size = 10, **options: Any) -> None:
        super().__init__(**options)
        self._count = num_examples_per_category

    @torch.no_grad()
    def analyze(self) -> None:
        examples, items, names = self.dl_factory.examples(self.split), self.dl_factory.encoded(self.split), []
        for category, places in self.categories.items():
            file_safe = re.sub(r"[^\w.-]", "_", str(category))[:40]
            label = f"{category:03d}" if isinstance(category, int) else file_safe
            for place in places[: self._count]:
                maps = {
                    kind: own.float().cpu().contiguous()
                    for kind, own in self.model.attentions(self._batch([items[place]])).items()
                }
                names.append(name := f"category-{label}_idx-{examples[place]['idx']}")
                save_file(maps, self.analysis_root / f"{name}.safetensors")
                with warnings.catch_warnings(action="ignore"):  # Of each character that the font lacks.
                    self._draw(maps, items[place]).savefig(self.analysis_root / f"{name}.png", dpi=80)
        self.log({f"pred/{self.split}_attention_examples": len(names)})

    def _draw(self, maps: Mapping[str, Tensor], item: Encoded) -> Any:
        source, target = self.tokenizer.spell(item.prompt), self.tokenizer.spell(item.labels)
        read = source + target if self.dl_factory.is_decoder_only else ["<start>", *target[:-1]]
        words = {"encoder": (source, source), "decoder": (read, read), "cross": (read, source)}
        layers, side = max(map(len, maps.values())), min(7.0, 2 + 0.11 * max(len(source), len(read)))
        figure = _figure(side * layers, side * len(maps))
        for row, (kind, values) in enumerate(maps.items()):
            for layer, heads in enumerate(values):
                axes = figure.add_subplot(
                    len(maps), layers, row * layers + layer + 1, title=f"{kind}, layer {layer + 1}"
                )
                axes.imshow(heads.mean(0), cmap="Blues", vmin=0, vmax=1, aspect="auto")
                for axis, labels, turn in zip((axes.yaxis, axes.xaxis), words[kind], (0, 90), strict=True):
                    if len(labels) <= _MOST_LABELS:
                        axis.set_ticks(
                            range(len(labels)),
                            [word[:16] for word in labels],
                            size=7,
                            rotation=turn,
                            parse_math=False,
                        )
        return figure


@Analyzer.register("runtime")
class RuntimeAnalyzer(Analyzer):
    """On one batch of each of some categories. Training is a forward and backward pass, with no update.

    Memory is the most that tensors took beyond the weights.
    """

    def __init__(
        self, batch_size: Size = 8, max_categories: Size = 8, repeats: Size = 3, **options: Any
    ) -> None:
        super().__init__(**options)
        self._batch_size, self._most, self._repeats = batch_size, max_categories, repeats

    def analyze(self) -> None:
        names, items, table = list(self.categories), self.dl_factory.encoded(self.split), {}
        count = min(self._most, len(names))
        chosen = [names[round(n * (len(names) - 1) / max(1, count - 1))] for n in range(count)]
        for category in chosen:
            places = self.categories[category]
            table[category] = self._measure([items[places[n % len(places)]] for n in range(self._batch_size)])
            for (work, measure), value in table[category].items():
                self.log({f"pred/{self.split}_runtime_{work}_{measure}_{category}": round(value, 3)})
        figure = _figure(11, 3.2)
        for number, measure in enumerate(("ms", "memory_mib", "tokens_per_s"), start=1):
            axes = figure.add_subplot(1, 3, number, title=measure)
            for work in ("training", "generation"):
                axes.plot(
                    _by_category(axes, chosen),
                    [table[own][work, measure] for own in chosen],
                    marker="o",
                    label=work,
                )
            axes.set_ylim(bottom=0)
        figure.axes[0].legend()
        figure.savefig(self.analysis_root / "runtime.png", dpi=100)

    def _measure(self, items: Sequence[Encoded]) -> dict[tuple[str, str], float]:
        model, batch = self.model, self._batch(items)

        def train() -> int:
            model.loss(batch, model.module.train()).backward()
            model.module.eval().zero_grad()
            return model.count_labels(batch)

        @torch.no_grad()
        def generate() -> int:
            texts = model.generate([item.prompt for item in items], [len(item.labels) for item in items])
            return sum(map(len, texts))

        found: dict[tuple[str, str], float] = {}
        for name, work in (("training", train), ("generation", generate)):
            with TensorMemory() as memory:  # It warms up too.
                tokens = work()
            seconds = statistics.median(self._seconds(work) for _ in range(self._repeats))
            found |= {
                (name, "ms"): 1000 * seconds,
                (name, "memory_mib"): memory.peak / 2**20,
                (name, "tokens_per_s"): tokens / seconds,
            }
        return found

    def _seconds(self, work: Callable[[], int]) -> float:
        began = time.perf_counter()
        work()
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began
