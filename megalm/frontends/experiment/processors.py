"""What a task knows of its examples: their answer and category, and how to make more."""

import random
import re
from collections.abc import Mapping
from typing import Any, Literal

from megalm.config import Count, Section, Size
from megalm.frontends.experiment.registry import ConfigError, Registrable

Example = dict[str, Any]

_TRIES = 50


class DataInstanceProcessor(Registrable):
    """The base changes no text, and sorts examples by the words of their target."""

    default_implementation = "identity"

    def __call__(self, example: Example) -> Example:
        """`example` has "source" and "target". The result has "answer" and "category" too."""
        return {"answer": example["target"], "category": len(example["target"].split()), **example}

    def parse_line(self, line: str) -> tuple[str, str] | None:
        """The source and target of a line in the task's own form."""
        return None

    def generate(self, split: str) -> list[Example] | None:
        """The examples of a split that needs no file."""
        return None

    def extract_answer_from_prediction(self, prediction: str) -> Any:
        """A ValueError or LookupError means that it has none, and is wrong."""
        return " ".join(prediction.split())

    def is_prediction_correct(self, prediction: str, data_instance: Mapping[str, Any]) -> bool:
        """Whether the answer in `prediction` equals the example's, apart from the spacing between words."""
        answer = self.extract_answer_from_prediction(prediction)
        return str(answer).split() == str(data_instance["answer"]).split()


@DataInstanceProcessor.register("identity")
class Identity(DataInstanceProcessor):
    def __call__(self, example: Example) -> Example:
        return super().__call__(example) | {"answer": example["target"]}  # Whatever else a file calls that.


@DataInstanceProcessor.register("scan")
class Scan(DataInstanceProcessor):
    def parse_line(self, line: str) -> tuple[str, str] | None:
        source, found, target = line.partition("OUT:")
        source = source.strip()
        return (source.removeprefix("IN:"), target) if found and source.startswith("IN:") else None


class Lengths(Section):
    count: Size
    max_length: Size
    min_length: Size = 1


class _Generated(DataInstanceProcessor):
    """No split repeats a source of an earlier one, where its lengths leave a choice."""

    def __init__(
        self, generate: dict[Literal["train", "valid", "test"], Lengths] | None = None, seed: Count = 0
    ) -> None:
        self._splits: dict[Any, Lengths] = generate or {}
        self._seed = seed
        self._made: dict[str, list[Example]] = {}
        for split, own in self._splits.items():
            if own.min_length > own.max_length:
                raise ConfigError(("generate", split, "min_length"), "is above max_length")

    def _draw(self, draws: random.Random, length: int) -> tuple[str, str]:
        raise NotImplementedError

    def generate(self, split: str) -> list[Example] | None:
        if (lengths := self._splits.get(split)) is None or split in self._made:
            return self._made.get(split)
        earlier = ("train", "valid", "test")[: ("train", "valid", "test").index(split)]
        seen = {example["source"] for name in earlier for example in self.generate(name) or ()}
        draws, made = random.Random(f"{self._seed}/{split}"), []
        for _ in range(lengths.count):
            for _ in range(_TRIES):
                source, target = self._draw(draws, draws.randint(lengths.min_length, lengths.max_length))
                if source not in seen:
                    break
            made.append({"source": source, "target": target})
        return self._made.setdefault(split, made)


@DataInstanceProcessor.register("s2s_copy")
class Copy(_Generated):
    def __init__(self, symbols: Size = 10, **options: Any) -> None:
        super().__init__(**options)
        self._symbols = symbols

    def _draw(self, draws: random.Random, length: int) -> tuple[str, str]:
        text = " ".join(str(draws.randrange(self._symbols)) for _ in range(length))
        return text, text


@DataInstanceProcessor.register("s2s_reverse")
class Reverse(Copy):
    def _draw(self, draws: random.Random, length: int) -> tuple[str, str]:
        text, _ = super()._draw(draws, length)
        return text, " ".join(text.split()[::-1])


@DataInstanceProcessor.register("s2s_addition")
class Addition(_Generated):
    """Each digit is a word. The category is the length of the longest number in the source."""

    def _draw(self, draws: random.Random, length: int) -> tuple[str, str]:
        sizes = draws.sample([length, draws.randint(1, length)], 2)
        first, second = (draws.randrange(10 ** (size - 1) * (size > 1), 10**size) for size in sizes)
        return f"{first} + {second}", str(first + second)

    def __call__(self, example: Example) -> Example:
        source, target = (
            " ".join(re.findall(r"\d|[^\d\s]+", example[side])) for side in ("source", "target")
        )
        longest = max(map(len, re.findall(r"\d+", source.replace(" ", ""))), default=0)
        return {
            "answer": target.replace(" ", ""),
            "category": longest,
            **example,
            "source": source,
            "target": target,
        }

    def extract_answer_from_prediction(self, prediction: str) -> str:
        if not re.fullmatch(r"-?\d+", digits := "".join(prediction.split())):
            raise ValueError("The prediction is no number")
        return digits
