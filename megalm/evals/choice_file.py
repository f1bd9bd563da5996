"""A local file of multiple-choice questions, scored as lm-evaluation-harness would, but without it."""

import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from data_utils.readers.choices import Question, read_questions
from megalm.config import EVALS_PREFIX, EvalsConfig
from megalm.evals.suite import FEWSHOT_SEED, Request
from megalm.runtime.errors import UserError


class ChoiceFile:
    """A `Suite` of one task. `acc` picks the likeliest choice, and `acc_norm` the likeliest per character."""

    def __init__(self, name: str, path: Path, config: EvalsConfig) -> None:
        if not path.is_file():
            raise UserError(f"evals.tasks has {path}, which is not a file. Check the path.")
        questions, shots = read_questions(path), config.num_fewshot or 0
        if shots >= len(questions):
            raise UserError(
                f"evals.num_fewshot is {shots}, and {path} has only {len(questions) - 1} other question(s) to "
                "show before each. Lower it."
            )
        self._questions = questions[: config.limit]
        self._metrics = [f"{EVALS_PREFIX}{name}/{metric}" for metric in ("acc", "acc_norm")]
        self.lower_is_better: dict[str, bool | None] = dict.fromkeys(self._metrics, False)
        self.requests: list[Request] = []
        draw = random.Random(FEWSHOT_SEED)
        for question in self._questions:
            examples = [other for other in draw.sample(questions, shots + 1) if other != question][:shots]
            solved = [own.prompt + _continuation(own, own.choices[own.answer]) for own in examples]
            context = "\n\n".join([*solved, question.prompt])
            for choice in question.choices:
                self.requests.append(
                    Request(name, "loglikelihood", (context, _continuation(question, choice)))
                )

    def scores(self, answers: Sequence[Any]) -> dict[str, float]:
        remaining, hits = iter(answers), []
        for _, choices, answer in self._questions:
            totals = np.array([next(remaining)[0] for _ in choices])
            per_character = totals / [len(choice) for choice in choices]
            hits.append((totals.argmax() == answer, per_character.argmax() == answer))
        return dict(zip(self._metrics, map(fmean, zip(*hits, strict=True)), strict=True))


def _continuation(question: Question, choice: str) -> str:
    is_separated = question.prompt[-1:].isspace() or choice[0].isspace()
    return choice if is_separated else f" {choice}"
