"""The quick starts' corpus: Python's own reference text and source, and questions about its modules."""

import json
import random
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from megalm.runtime.files import replace_file

FOLDER = "runs/python_text"
_QUESTIONS = ("What is {} for?", "Describe the module {}.", "Tell me about {}.", "Why would I import {}?")


def _write(path: Path, documents: Iterable[str]) -> None:
    if path.exists():  # A run must resume on the same text, also after Python is upgraded.
        return
    if path.suffix == ".jsonl":
        lines = [json.dumps({"text": text}) for text in documents]
    else:  # Short lines, for denoising.
        stripped = (line.strip() for text in documents for line in text.split("\n"))
        lines = [line for line in stripped if 20 <= len(line) <= 60]
    replace_file(path, "".join(f"{line}\n" for line in lines))


def write_reference_text(path: Path) -> None:
    """Write Python's language reference: as documents if `path` ends in .jsonl, and otherwise as short lines."""
    from pydoc_data.topics import topics

    _write(path, (topics[topic] for topic in sorted(topics)))


def _summaries(modules: Iterable[Path]) -> dict[str, str]:
    """By each module's name, the first line of its docstring, if that is a short sentence."""
    lines = {}
    for module in modules:
        text = module.read_text("utf-8", "replace")
        if start := re.search(r'\A(?:#.*\n|\s)*r?"""\s*(.*?)(?:"""|\n)', text):
            lines[module.stem] = start[1].strip()
    return {name: line for name, line in lines.items() if line.endswith(".") and len(line) <= 80}


def _conversations(summaries: dict[str, str]) -> Iterator[object]:
    for name, summary in summaries.items():
        for question in _QUESTIONS:
            asked = {"role": "user", "content": question.format(name)}
            yield {"messages": [asked, {"role": "assistant", "content": summary}]}


def _quiz(summaries: dict[str, str]) -> Iterator[object]:
    draw = random.Random(0)
    for name, summary in summaries.items():
        choices = draw.sample(sorted(set(summaries.values()) - {summary}), 3)
        choices.insert(answer := draw.randrange(4), summary)
        yield {"question": f"What is {name} for?\n", "choices": choices, "answer": answer}


def write_sample_text() -> None:
    folder = Path(FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for name in ("reference.jsonl", "lines_en.txt"):
        write_reference_text(folder / name)
    for name in ("source.jsonl", "lines_py.txt"):
        _write(folder / name, (module.read_text("utf-8", "replace") for module in modules))
    for name, records in (("chat.jsonl", _conversations), ("quiz.jsonl", _quiz)):
        if not (folder / name).exists():
            lines = (f"{json.dumps(record)}\n" for record in records(_summaries(modules)))
            replace_file(folder / name, "".join(lines))


if __name__ == "__main__":
    write_sample_text()
