"""The options of `megalm prepare`."""

import json

import pytest
import typer
from typer.testing import CliRunner

from data_utils.errors import DataError
from data_utils.indexed import IndexedCorpus
from data_utils.tokenization import load_tokenizer
from megalm.cli.prepare import command


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGALM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("id;body\n1;ab\n2;\n3;c;d\n4;ba\n")
    app = typer.Typer()
    app.command()(command)
    return lambda arguments: CliRunner().invoke(app, f"--output out {arguments}", catch_exceptions=False)


def test_a_job_and_then_the_merge(run):
    arguments = "a.csv --tokenizer char --langs en,de --text-key body --skip-bad-records --dtype uint8"
    job = run(f"{arguments} --no-append-eod --job 0/1")
    assert json.loads(job.stdout)["documents"] == 2
    assert "100%" in job.stderr
    summary = json.loads(run(f"{arguments} --no-append-eod").stdout)
    assert [summary[key] for key in ("dtype", "empty_records", "bad_records")] == ["uint8", 1, 1]
    corpus = IndexedCorpus("out")
    assert [document.tolist() for document in corpus] == [[0, 1], [1, 0]]
    assert load_tokenizer(corpus.tokenizer_path, langs=["de"]).decode(corpus.tokens) == "abba"


def test_reading_options(run, tmp_path):
    (tmp_path / "a.dump").write_bytes('q~text\nwhy~"é" it is\n'.encode("cp1252"))
    options = "--format csv --delimiter ~ --no-quotes --encoding cp1252 --prompt-key q --no-progress"
    assert run(f"a.dump --tokenizer byte {options}").stderr == ""
    corpus = IndexedCorpus("out")
    assert (bytes(corpus[0][:-1].tolist()).decode(), corpus.prompt_lengths[0]) == ('why"é" it is', 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text-key body", "a.csv, line 4"),
        ("--document line", "document is for text"),
        ("--job 3", "as in 0/8"),
        ("b.csv", "b.csv does not exist"),
    ],
)
def test_mistakes(run, arguments, message):
    with pytest.raises(DataError, match=message):
        run(f"a.csv --tokenizer byte {arguments}")
