"""Write the quick start's corpus: the English reference text and the source that ship with Python."""

import json
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics


def write(path: Path, documents: Iterable[str]) -> None:
    if path.exists():  # A run must resume on the same text, also after Python is upgraded.
        return
    partial = path.with_suffix(f".{os.getpid()}.partial")
    if path.suffix == ".jsonl":
        lines = [json.dumps({"text": text}) for text in documents]
    else:  # Short ones, for denoising.
        lines = [
            own for text in documents for line in text.split("\n") if 20 <= len(own := line.strip()) <= 60
        ]
    partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    partial.replace(path)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for name in ("reference.jsonl", "lines_en.txt"):
        write(folder / name, (topics[topic] for topic in sorted(topics)))
    for name in ("source.jsonl", "lines_py.txt"):
        write(folder / name, (module.read_text("utf-8", "replace") for module in modules))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/python_text"))
