"""The files of a split's predictions."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megalm.frontends.experiment.data import DataLoaderFactory
from megalm.frontends.experiment.folder import write_lines
from megalm.frontends.experiment.processors import Example
from megalm.runtime.errors import UserError


def predictions_file(root: Path, split: str) -> Path:
    return root / f"pred_out_{split}.jsonl"


def combined_file(root: Path, split: str) -> Path:
    return root / f"pred_combined_{split}.jsonl"


def report_file(root: Path, split: str) -> Path:
    return root / f"report_{split}.html"


def write_predictions(root: Path, split: str, texts: Iterable[str]) -> None:
    for outdated in (combined_file(root, split), report_file(root, split)):
        outdated.unlink(missing_ok=True)
    write_lines(predictions_file(root, split), ({"prediction": text} for text in texts))


def read_predictions(root: Path, split: str, count: int) -> list[str]:
    path = predictions_file(root, split)
    try:
        texts = [json.loads(line)["prediction"] for line in path.read_bytes().splitlines()]
    except (OSError, ValueError, KeyError, TypeError):
        texts = []
    if len(texts) != count:
        raise UserError(f"{path} is missing or incomplete. Run predict --split {split} first.")
    return texts


def judged(root: Path, data: DataLoaderFactory, split: str) -> list[tuple[Example, str, bool]]:
    """Each example with its prediction, less any prompt, and whether that is right."""
    examples, found = data.examples(split), []
    for example, item, text in zip(
        examples, data.encoded(split), read_predictions(root, split, len(examples)), strict=True
    ):
        if data.is_decoder_only:
            text = text.removeprefix(data.tokenizer.decode(item.prompt).strip()).strip()
        found.append((example, text, _is_correct(data, text, example)))
    return found


def _is_correct(data: DataLoaderFactory, text: str, example: Mapping[str, Any]) -> bool:
    try:
        return bool(data.instance_processor.is_prediction_correct(text, example))
    except (ValueError, LookupError):  # It cannot be parsed.
        return False
