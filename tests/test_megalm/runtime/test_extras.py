"""Optional libraries: each works where it is installed, and is missed only by what asks for it."""

import json
import os
import subprocess
import sys

import pytest

from tests.jobs import assert_one_message, write_config
from tests.runs import TEXT, assert_same_run, run, step_folder

pytestmark = pytest.mark.slow

ABSENT = ["deepspeed", "hjson", "apex", "bitsandbytes", "wandb", "transformers", "matplotlib", "pyarrow"]


def test_without_extras_or_a_compiler_all_else_works(reference, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "PATH": str(tmp_path)}

    def megalm(*arguments):
        command = [sys.executable, "-m", "megalm", *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert megalm("prepare", TEXT, "--output", tmp_path / "text", "--tokenizer", "byte").returncode == 0
    config = write_config(tmp_path, data={"train": str(tmp_path / "text")})
    assert_one_message(
        megalm("train", config, "parallel.backend=deepspeed"), "pip install 'megalm[deepspeed]'"
    )
    assert_one_message(megalm("train", config, "train.compile=true"), "C++ compiler")
    assert megalm("train", config, "parallel.backend=fsdp", "--nproc", 2).returncode == 0
    assert_same_run(tmp_path / "run", reference)
    exported = megalm("export", tmp_path / "run", tmp_path / "out")
    assert (exported.returncode, "transformers is not installed" in exported.stderr) == (0, True)
    assert megalm("generate", tmp_path / "out", "--prompt", "def").stdout.startswith("def")


def _records(data):
    """Of a .wandb file: LevelDB's log, in blocks of 32 KiB, after a header of 7 bytes."""
    at, record = 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield record
            record = b""


def _sent_to_wandb(folder):
    from wandb.proto import wandb_internal_pb2

    runs, rows = set(), []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for data in _records(path.read_bytes()):
            record = wandb_internal_pb2.Record.FromString(data)
            runs.add(record.run.run_id)
            if record.history.item:
                rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item})
    return runs - {""}, rows


def test_each_step_stands_once_in_one_wandb_run(tmp_path):
    settings = {"wandb": {"project": "test"}, "checkpoint": {"keep_last": 0}}
    run(tmp_path, train={"stop_at": 12, "save_every": 5}, **settings)
    step_folder(tmp_path, 12).rename(tmp_path / "lost")  # As if it had been killed before that save.
    run(tmp_path, 2, **settings)
    runs, rows = _sent_to_wandb(tmp_path)
    assert len(runs) == 1
    assert [row["_step"] for row in rows] == list(range(1, 21))
    assert [row["_step"] for row in rows if {"loss", "valid_loss"} <= row.keys()] == [10, 20]
