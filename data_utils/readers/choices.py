"""Files of multiple-choice questions. docs/evaluation.md describes their form."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from data_utils.errors import DataError
from data_utils.readers.examples import json_records
from data_utils.readers.reader import read_text_file
from data_utils.readers.source import matching_names
from data_utils.readers.streams import is_valid

# The spellings of each field. The first that a record has is taken.
_PASSAGE_KEYS = ("context", "passage", "article")
_QUESTION_KEYS = ("question", "query", "prompt", "ctx", "goal", "input")
_CHOICES_KEYS = ("choices", "options", "endings")
_ANSWER_KEYS = ("answer", "answerKey", "gold", "label", "target")
_CHOICE_PREFIXES = ("", "choice", "option", "answer", "ending", "sol")  # For keys such as A, optionA or sol1.
_FORM = '{"question": "2 + 2 =", "choices": ["3", "4"], "answer": 1}'


class Question(NamedTuple):
    """A prompt, its possible continuations, and the index of the right one."""

    prompt: str
    choices: list[str]
    answer: int


class _Record(NamedTuple):
    """A question whose answer is not settled. `readings` has the index that each way of reading it gives."""

    where: str
    prompt: str
    choices: list[str]
    readings: dict[str, int]


def read_questions(path: Path) -> list[Question]:
    """Read JSON lines, or one JSON array, of multiple-choice questions.

    An answer such as "2" may be an index, a label or a choice's text. A reading that fits the whole file is preferred.
    """
    records = [_parse(value, f"{path}, {place}") for place, value in json_records(path, read_text_file(path))]
    if not records:
        raise DataError(f"{path} holds no question. Write one a line, such as {_FORM}.")
    fit_all = set.intersection(*(set(record.readings) for record in records))
    questions = []
    for where, prompt, choices, readings in records:
        fitting = {kind: index for kind, index in readings.items() if kind in fit_all or not fit_all}
        if len(indices := set(fitting.values())) > 1:
            raise DataError(
                f"{where}: the answer could be {' or '.join(fitting)}, and those are different choices. "
                "Give the index of the right choice, counted from 0, as a number without quotes."
            )
        questions.append(Question(prompt, choices, indices.pop()))
    return questions


def _parse(record: Any, where: str) -> _Record:
    if not isinstance(record, dict):
        raise DataError(f"{where}: a question must be an object, such as {_FORM}.")
    passage, question = _find(record, _PASSAGE_KEYS), _find(record, _QUESTION_KEYS)
    if isinstance(question, dict):  # ARC's and CommonsenseQA's own files keep the choices beside the stem.
        record, question = record | question, question.get("stem")
    choices, answer = _find(record, _CHOICES_KEYS), _find(record, _ANSWER_KEYS)
    choices = _separate_choices(record) if choices is None else choices
    parts = [_text(part, "the question", where) for part in (passage, question) if part is not None]
    for key, value in (("question", parts or None), ("choices", choices), ("answer", answer)):
        if value is None:
            raise DataError(
                f"{where}: there is no value for {key!r} (found: {', '.join(list(record)[:12]) or 'no keys'}). "
                f"A question looks like {_FORM}."
            )
    labels, texts = _labelled(choices, where)
    if not (readings := _readings(answer, labels, texts)):
        raise DataError(
            f"{where}: the answer {answer!a:.60} names none of the {len(texts)} choices. Give its index from 0 to "
            f"{len(texts) - 1}, its letter or its text."
        )
    return _Record(where, "\n".join(filter(None, parts)), texts, readings)


def _find(record: Mapping[str, Any], keys: Sequence[str]) -> Any:
    values = (record[name] for key in keys for name in matching_names(record, key))
    return next((value for value in values if value is not None), None)


def _separate_choices(record: Mapping[str, Any]) -> list[Any] | None:
    """The choices of a record that has a key for each, such as A to D, or sol1 and sol2."""
    for prefix in _CHOICE_PREFIXES:
        for marks in (ascii_uppercase, "0123456789", "123456789"):
            choices = []
            for mark in marks:
                if (choice := _find(record, [prefix + mark, f"{prefix}_{mark}"])) is None:
                    break
                choices.append(choice)
            if len(choices) > 1:
                return choices
    return None


def _labelled(choices: Any, where: str) -> tuple[list[str], list[str]]:
    """Return the labels that the file gives its choices, if any, and their texts."""
    labels: Any = []
    if isinstance(choices, dict) and "text" in choices:
        labels, choices = choices.get("label", []), choices["text"]
    elif isinstance(choices, dict):
        labels, choices = list(choices), list(choices.values())
    elif isinstance(choices, list) and all(
        isinstance(choice, dict) and "text" in choice for choice in choices
    ):
        labels = [choice["label"] for choice in choices if "label" in choice]
        choices = [choice["text"] for choice in choices]
    if not isinstance(choices, list) or len(choices) < 2:
        raise DataError(f"{where}: the choices are {choices!a:.60}, and must be a list of at least two.")
    if not isinstance(labels, list) or len(labels) not in (0, len(choices)):
        raise DataError(f"{where}: the labels are {labels!a:.60}, and there must be one for each choice.")
    texts = [_text(choice, "a choice", where) for choice in choices]
    if not all(text.strip() for text in texts):
        raise DataError(f"{where}: a choice is blank. Remove it, or give it a text.")
    return [str(label).strip().upper() for label in labels], texts


def _text(value: Any, what: str, where: str) -> str:
    if type(value) not in (str, int, float) or not is_valid(str(value)):
        raise DataError(f"{where}: {what} is {value!a:.60}, and must be text.")
    return str(value)


def _readings(answer: Any, labels: Sequence[str], texts: Sequence[str]) -> dict[str, int]:
    if type(answer) in (int, float):  # pandas writes 1 as 1.0.
        if answer not in range(len(texts)):
            return {}
        return {"an index": int(answer)}
    if not isinstance(answer, str):
        return {}
    answer, readings = answer.strip(), {}
    if not labels and re.fullmatch("[0-9]{1,3}", answer) and int(answer) < len(texts):
        readings["an index"] = int(answer)
    labels = labels or list(ascii_uppercase[: len(texts)])
    if (label := answer.strip("().").upper()) in labels:
        readings["a label"] = labels.index(label)
    if answer in (stripped := [text.strip() for text in texts]):
        readings["a choice's text"] = stripped.index(answer)
    return readings
