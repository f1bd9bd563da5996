"""Small tokenizers and files for the tests of readers, corpora and preparation."""

import json
import logging
import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_utils.readers import ReadOptions, open_source, read_records
from tests.shared_data import REPO


@dataclass
class CodePoints:
    """A character's id is its code point, and 0 ends a document.

    It stops at "<wait>" for as long as the file `gate` exists, and dies at "<die>".
    """

    vocab_size: int = 2**16
    fingerprint: str = "code points"
    name: str = "code points"
    eod_id: int = 0
    gate: str = ""
    calls: int = 0

    def encode_batch(self, texts):
        self.calls += 1
        if self.gate and any("<wait>" in text for text in texts):
            Path(f"{self.gate}.reached.{os.getpid()}").touch()
            while os.path.exists(self.gate):
                time.sleep(0.01)
        if "<die>" in texts:
            os._exit(9)
        if "<warn>" in texts:
            logging.getLogger("code_points").warning("A warning from %s", "the tokenizer")
        return [np.array([ord(char) for char in text], np.int32) for text in texts]


def texts_of(corpus):
    """The documents of a corpus made with CodePoints."""
    return ["".join(map(chr, corpus[number])) for number in range(len(corpus))]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def read(path, counts=None, **options):
    """The documents of a file: each is its text, or (prompt, text)."""
    documents, parts = [], []
    with open_source(path, ReadOptions(**options), Counter() if counts is None else counts) as source:
        for text, prompt, continues in read_records(source):
            parts.append(text)
            if not continues:
                documents.append((prompt, "".join(parts)) if prompt else "".join(parts))
                parts = []
    assert not parts
    return documents


def corpus_bytes(prefix):
    return [Path(f"{prefix}{suffix}").read_bytes() for suffix in (".bin", ".idx", ".meta.json")]


def start_python(code, *arguments):
    """A process that runs the code with the preparation API and CodePoints at hand."""
    imports = (
        "import sys; from data_utils.preparation import *; from tests.test_data_utils.corpus_helpers import *"
    )
    command = [sys.executable, "-c", f"{imports}\n{code}", *map(str, arguments)]
    return subprocess.Popen(command, cwd=REPO, stdout=subprocess.PIPE, text=True)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
