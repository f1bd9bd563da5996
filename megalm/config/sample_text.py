"""The quick starts' corpus: the English reference text and the source that ship with Python."""

import json
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from megalm.runtime.files import replace_file

FOLDER = "runs/python_text"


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


def write_sample_text() -> None:
    folder = Path(FOLDER)
    folder.mkdir(parents=True, exist_ok=True)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for name in ("reference.jsonl", "lines_en.txt"):
        write_reference_text(folder / name)
    for name in ("source.jsonl", "lines_py.txt"):
        _write(folder / name, (module.read_text("utf-8", "replace") for module in modules))


if __name__ == "__main__":
    write_sample_text()
