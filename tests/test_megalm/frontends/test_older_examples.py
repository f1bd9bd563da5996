"""The commands that the users of Chinese-Transformer-XL and YANMTT type, with their files as they have them."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece

from data_utils.tokenization import load_tokenizer, train_sentencepiece
from megalm.config import Config
from megalm.config.changed_defaults import changed_defaults
from megalm.frontends import pretrain_gpt2, pretrain_nmt
from megalm.frontends.pretrain_gpt2 import job as gpt2_job
from megalm.frontends.pretrain_nmt import job as nmt_job
from tests.jobs import assert_one_message
from tests.runs import TEXT, curve

TINY = [
    *"pretrain-gpt2 --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8".split(),
    *"--eval-iters 1 --train-iters 4 --log-interval 1 --split 90,5,5 --warmup 0.25".split(),
]
CHARACTERS = ["--tokenizer-type", "CharacterLevelTokenizer"]
CHINESE = ["--tokenizer-type", "ChineseSPTokenizer"]


@pytest.fixture(autouse=True)
def _corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [line for line in Path(TEXT).read_text().splitlines() if line.strip()][:60]
    records = "".join(json.dumps({"prompt": line[:3], "text": line[3:] + "."}) + "\n" for line in lines)
    for name in ("baike", "baike.jsonl"):
        Path(name).write_text(records)


def _run_in(folder):
    (run,) = Path(folder).iterdir()
    return run


def test_json_lines_are_read_as_records_whatever_the_files_name(megalm):
    for data, folder in (("baike", "bare"), ("baike.jsonl", "named")):
        assert (
            megalm(*TINY, *CHARACTERS, "--train-data", data, "--split", 1, "--save", folder).returncode == 0
        )
    assert curve(_run_in("bare")) == curve(_run_in("named"))
    assert_one_message(megalm(*TINY, *CHARACTERS, "--train-data", "baike", TEXT), "baike holds JSON, and")


def test_a_run_that_read_json_as_plain_text_resumes_as_the_same_run(megalm, monkeypatch):
    flags = [*TINY, *CHARACTERS, "--train-data", "baike"]
    with monkeypatch.context() as patch:  # As megalm 0.1.0 did.
        patch.setattr("data_utils.readers.starts_like_json", lambda file, options: False)
        patch.setattr("megalm.training.run.setup.check_formats", lambda data, saved: None)
        megalm(*flags, "--save", "whole")
        megalm(*flags, "--save", "kept", "--exit-interval", 2)
    assert "has read it as plain text" in megalm(*flags, "--save", "kept", "--load", "kept").stderr
    assert curve(_run_in("kept")) == curve(_run_in("whole"))


def test_the_chinese_tokenizer_is_found_and_then_the_run_has_its_own(megalm):
    flags = [*TINY, *CHINESE, "--train-data", "baike", "--save", "kept", "--load", "kept"]
    assert_one_message(megalm(*flags), "chinese_sentencepiece/cog-pretrain.model")
    model = train_sentencepiece([Path(TEXT).read_text()], 200, "bpe")
    Path("chinese_sentencepiece").mkdir()
    Path("chinese_sentencepiece/cog-pretrain.model").write_bytes(model)
    assert megalm(*flags, "--exit-interval", 2).returncode == 0
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode("wrap text")
    assert load_tokenizer(_run_in("kept") / "tokenizer").EncodeAsIds("wrap text").tokenization == expected

    shutil.rmtree("chinese_sentencepiece")
    assert megalm(*flags).returncode == 0
    assert len(curve(_run_in("kept"))) == 4
    Path("prompts").write_text("wrap\n")
    generate = ["pretrain-gpt2", "--load", "kept", "--test-data-path", "prompts", "--out-seq-length", 8]
    text = megalm(*generate).stdout
    assert text.startswith("wrap") and megalm(*generate, *CHINESE).stdout == text
    assert [path.read_text() for path in Path("samples").iterdir()] == [text, text]


def test_a_run_never_goes_on_in_a_folder_of_older_checkpoints(megalm):
    flags = [*TINY, *CHARACTERS, "--train-data", "baike"]
    megalm(*flags, "--save", "kept", "--exit-interval", 2)
    (older := Path("old", _run_in("kept").name, "7")).mkdir(parents=True)
    (older / "mp_rank_00_model_states.pt").write_bytes(b"theirs")
    (tracker := older.with_name("latest_checkpointed_iteration.txt")).write_text("7")
    assert_one_message(megalm(*flags, "--load", "kept", "--save", "old"), "another program's checkpoints")
    assert tracker.read_text() == "7"


def test_a_key_whose_default_has_changed_is_left_to_the_stored_run():
    configs = [
        gpt2_job.translate(pretrain_gpt2.parse([*TINY[1:], *CHARACTERS, "--train-data", "baike.jsonl"]), 1),
        nmt_job.translate(pretrain_nmt.parse(["--langs", "en", "--mono_src", str(TEXT)]), 1),
    ]
    for config in configs:
        for section, key, _ in changed_defaults(Config):
            assert key not in getattr(config, section).model_fields_set, key


@pytest.mark.parametrize("style", ["constant", "linear"])
def test_a_warm_up_of_less_than_one_update_keeps_the_formulas_rates(megalm, style):
    schedule = ["--warmup", 0.01, "--lr", 0.001, "--lr-decay-style", style]
    assert megalm(*TINY, *CHARACTERS, *schedule, "--train-data", "baike", "--save", "kept").returncode == 0
    expected = [0.001 * (1 - (t - 0.04) / 4 if style == "linear" else 1) for t in range(1, 5)]
    assert curve(_run_in("kept"), "lr") == pytest.approx(expected)


def test_a_branch_leaves_the_tensorboard_files_of_its_source_alone(megalm):
    flags = [*TINY, *CHARACTERS, "--train-data", "baike", "--save-interval", 2]
    megalm(*flags, "--save", "kept")
    (events,) = Path("runs").glob("*/events.*")
    before = events.read_bytes()
    assert (
        megalm(*flags, "--load", _run_in("kept") / "checkpoints/step_00000002", "--save", "other").returncode
        == 0
    )
    assert events.read_bytes() == before
