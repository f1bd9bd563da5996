"""A message names an option as the typed command spells it, and typing that option fixes the fault."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.jobs import assert_one_message, write_config
from tests.shared_data import REPO

COMMANDS = {
    "prepare": "prepare {} --output out --tokenizer byte",
    "tokenizer": "tokenizer {} --output out --vocab-size 300",
    "inspect": "inspect tiny.yaml data.train={}",
    "train": "train tiny.yaml data.train={}",
    "eval": "eval model --data {}",
    "pretrain-gpt2": "pretrain-gpt2 --train-data {} --tokenizer-type CharacterLevelTokenizer --save out",
}
TEXT = "Some text that fills a few samples. " * 40
FAULTY = {
    "key.jsonl": json.dumps({"body": TEXT}).encode(),
    "prompt.jsonl": json.dumps({"text": TEXT, "prompt": 1}).encode(),
    "latin.jsonl": json.dumps({"text": TEXT + "é"}, ensure_ascii=False).encode("cp1252"),
    "quotes.csv": f'id,text\n1,"Hi" {TEXT}\n'.encode(),
}


@pytest.fixture(autouse=True)
def work_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path)
    for name, content in FAULTY.items():
        Path(name).write_bytes(content)


@pytest.mark.parametrize(
    ("command", "file", "words"),
    [
        ("prepare", "key.jsonl", ["(--text-key)", "(--skip-bad-records)"]),
        ("prepare", "quotes.csv", ["use --no-quotes"]),
        ("tokenizer", "latin.jsonl", ["--encoding cp1252"]),
        ("train", "key.jsonl", ["(data.text_key)", "(data.skip_bad_records=true)"]),
        ("eval", "key.jsonl", ["(--text-key). Fix the record."]),
        ("eval", "latin.jsonl", ["save it as UTF-8"]),
        ("pretrain-gpt2", "key.jsonl", ["(--text-key)", "(--set data.skip_bad_records=true)"]),
    ],
)
def test_each_command_has_its_own_spelling(megalm, command, file, words):
    assert_one_message(megalm(*COMMANDS[command].format(file).split()), *words)


@pytest.mark.parametrize("command", ["prepare", "inspect"])
@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ("prompt.jsonl", r"\((.*) leaves it out"),
        ("latin.jsonl", r"\((.*), say"),
        ("quotes.csv", r"use (.*)\. Fix"),
    ],
)
def test_the_advice_works_as_typed(megalm, command, file, advice):
    arguments = COMMANDS[command].format(file).split()
    option = re.search(advice, megalm(*arguments).stderr)[1]
    done = megalm(*arguments, *shlex.split(option))
    assert done.returncode == 0, done.stderr


def test_no_reader_spells_a_flag_itself():
    for path in (REPO / "data_utils/readers").glob("*.py"):
        code = re.sub("#.*", "", path.read_text())
        assert not re.findall(r"--[a-z][\w-]+", code), path
