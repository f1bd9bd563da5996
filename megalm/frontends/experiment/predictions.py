"""The files of a split's predictions: alone, joined to their inputs, and as a report. Only rank 0 writes them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.frontends.experiment import report
from megalm.frontends.experiment.data import DataLoaderFactory
from megalm.frontends.experiment.folder import write_lines
from megalm.frontends.experiment.processors import Example
from megalm.frontends.experiment.setup import Setup
from megalm.runtime.errors import UserError
from megalm.runtime.files import write_text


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


def combine(setup: Setup, split: str, data_key: str, force: bool) -> dict[str, Any]:
    folder, examples, work = setup.folder, setup.data.examples(split), f"combined_{split}"
    made, output = _made(setup, split, data_key), combined_file(folder.path, split)
    rows = _write_report(setup, split, made)
    if force or folder.finished(work, made["key"], output) is None:
        pairs = zip(examples, read_predictions(folder.path, split, len(examples)), strict=True)
        write_lines(
            output,
            (
                {"prediction": text, "prompt": e["source"], "target": e["target"], "idx": e["idx"]}
                for e, text in pairs
            ),
        )
        setup.tracker.log_table(made["step"], f"pred_{split}_table", rows)
        folder.finish(work, made["key"], output, True)
    return {f"report_{split}": str(report_file(folder.path, split))}


def refresh_report(setup: Setup, split: str, data_key: str) -> None:
    """If there is one, and its predictions are not outdated."""
    if report_file(setup.folder.path, split).exists():
        with suppress(UserError):
            _write_report(setup, split, _made(setup, split, data_key))


def _made(setup: Setup, split: str, data_key: str) -> dict[str, Any]:
    """What `predict` noted of the present predictions."""
    folder, work = setup.folder, f"pred_{split}"
    key, path = folder.finished_for(work), predictions_file(folder.path, split)
    read_predictions(folder.path, split, len(setup.data.examples(split)))
    made = folder.finished(work, key, path)
    if made is None or made["data"] != data_key:
        raise UserError(f"{path} was not made from the present data. Run predict --split {split} again.")
    return made | {"key": key}


def _write_report(setup: Setup, split: str, made: dict[str, Any]) -> list[dict[str, Any]]:
    root = setup.folder.path
    rows = [
        {
            "idx": e["idx"],
            "input": e["source"],
            "gold": e["target"],
            "prediction": text,
            "is_correct": right,
            "diff": report.diff(text, e["target"]),
        }
        for e, text, right in judged(root, setup.data, split)
    ]
    # Not those of other weights or data.
    analyses = [
        analysis
        for analysis in sorted(root.glob(f"analysis/*__{split}"))
        if setup.folder.finished_for(analysis.name).startswith(made["key"])
    ]
    facts = {"step": made["step"], **made["metrics"]}
    facts.pop("runtime", None)
    write_text(report_file(root, split), report.render(f"{setup.name}: {split}", facts, rows, analyses))
    return rows
