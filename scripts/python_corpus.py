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
    partial.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    partial.replace(path)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    write(folder / "reference.jsonl", (topics[name] for name in sorted(topics)))
    write(folder / "source.jsonl", (module.read_text("utf-8", "replace") for module in modules))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/python_text"))
